"""Stored models of `preset = "paper"` have a history of 30 or of 50, and both open as they are."""

from freshrank.streams.topics.control import read_control
from tests.simulated_log import simulated_log, totals

PAPER = {"preset": "paper", "model": "dfn"}


def test_a_replay_and_then_a_deployment_keep_the_stored_history_unless_one_is_given(deployment):
    log = simulated_log(200).sort("ts")
    log[:100].write_csv("first.csv")
    log[100:].write_csv("second.csv")
    for name, given in {"first.csv": {"history": 50}, "second.csv": {}}.items():
        done = deployment.command("replay", name, "--state", "warm", **PAPER, **given)
        assert done.returncode == 0, done.stderr

    deployment.start("warm", **PAPER)
    deployment.wait_until_learned(*totals(log))
    assert deployment.stop("warm") == 0

    checkpoints = {"checkpoints": deployment.folder / "warm" / "checkpoints"}
    deployment.start("empty", **PAPER, **checkpoints)
    deployment.client.impression("ann", ["a"])
    shown, clicks, dislikes = totals(log)
    deployment.wait_until_learned(shown + 1, clicks, dislikes)
    assert read_control(deployment.settings).trainer.shape["history"] == "50"
    assert deployment.stop("empty") == 0

    assert "made with history = 50" in deployment.failure("empty", **PAPER, history=30)
