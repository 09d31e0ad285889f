"""A `Learner` that was saved in the midst of its work becomes a deployment, on the real broker."""

from freshrank import Learner
from freshrank.streams.topics.reports import now_ms


def test_open_windows_waiting_events_removals_and_arms_reach_the_deployment(
    deployment, monkeypatch
):
    deployment.common["arms"] = '{"b": {"wide": {"alpha": 0.2}}}'
    for name, value in deployment.environment().items():
        monkeypatch.setenv(name, value)
    users, now = [f"u{n}" for n in range(12)], now_ms() - 1000  # so that no event is ahead
    with Learner() as learner:
        for item in "abcd":
            learner.item(item, {"tag": item})
        learner.remove_item("d")
        for user in users:
            learner.impression(user, ["a", "b"], ts=now, id=f"shown-{user}")
        learner.promote("b")
        learner.advance()
        learner.dislike("u0", "a", ts=now + 100)
        learner.impression("waits", ["a"], ts=now + 200)
        assert (learner.status().open_impressions, learner.status().lag) == (24, 2)
        learner.save("main")

    for user in users:
        deployment.client.click(user, "b", impression=f"shown-{user}", ts=now + 500)
    deployment.client.flush()
    deployment.start("main")
    status = deployment.wait_until_learned(25, 12, 1)
    assert not any(status.skipped.values())
    listed = deployment.wait_for_list("u0", as_of=now + 500)
    assert ([scored.item for scored in listed.items], listed.arm) == (["c"], "b")
    assert "Users: control 100%" in deployment.command("promote", "--undo").stdout
    deployment.wait_for(
        lambda: [*deployment.client.scores("u0", follow=False)][-1].arm == "control"
    )
    deployment.stop_cleanly()
