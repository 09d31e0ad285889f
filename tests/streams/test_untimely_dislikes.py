"""A dislike blocks its item whatever its timestamp, and counts once."""

import pytest

from freshrank.messages import DAY_MS
from freshrank.streams.topics.reports import now_ms
from tests.foreign import create, produce

MAPPING = """
[sources.dislikes]
topic = "{topic}"
when = {{ hidden = true }}
user = "who"
item = "what"
ts = "when"
"""


@pytest.mark.parametrize("mapped", [False, True])
def test_a_dislike_blocks_its_item_whatever_its_timestamp(deployment, prefix, tmp_path, mapped):
    now, client, theirs = now_ms(), deployment.client, f"{prefix}.hides"
    refused = [now + 2 * DAY_MS, now // 1000, -1, "yesterday", True, {"s": 1}, 10**30]
    times = [*refused, 0, 5000, "1970-01-01T00:00:00Z"]
    records = []
    for number, ts in enumerate(times):
        native = {"user": "ann", "item": f"native-{number}", "ts": ts}
        records.append((deployment.topics.dislikes, "ann", native))
        if mapped:
            hide = {"who": "ann", "what": f"mapped-{number}", "when": ts, "hidden": True}
            records += [(theirs, None, hide), (theirs, None, hide | {"what": "kept", "hidden": 0})]
    disliked = [value.get("item") or value["what"] for _, _, value in records]
    disliked = [item for item in disliked if item != "kept"]
    if mapped:
        (tmp_path / "freshrank.toml").write_text(MAPPING.format(topic=theirs))
        create(deployment.settings, {theirs: 2})

    def listed():
        rankings = list(client.scores("ann", follow=False))
        return rankings and {scored.item for scored in rankings[-1].items}

    for item in [*disliked, "kept"]:
        client.item(item, {})
    client.impression("ann", ["kept"])
    client.flush()
    deployment.start(top_k=50, horizon="2s")
    deployment.wait_for(lambda: listed() == {*disliked, "kept"})
    produce(deployment.settings.kafka, records, partitioner="murmur2_random")
    deployment.wait_for(lambda: listed() == {"kept"})

    letters = len(refused) + (len(refused) - 1) * mapped  # a mapping reads seconds too
    counts = {"no_impression": len(disliked) - letters, "unmapped": len(times) * mapped}

    def counted():
        status = deployment.status()
        found = {why: status.skipped.get(why, 0) for why in counts}
        return found == counts and status.dead_letters == letters and not status.lag

    deployment.wait_for(counted)
    deployment.kill()
    client.click("ann", "other", ts=(restarted := now_ms()))
    deployment.start("empty", top_k=50, horizon="1h")
    after = deployment.wait_for_list("ann", as_of=restarted)
    assert {scored.item for scored in after.items} == {"kept"}
    deployment.wait_for(counted)
    assert len(list(client.dead_letters(follow=False))) == letters
