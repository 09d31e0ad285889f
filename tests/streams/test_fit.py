"""What does not fit, as a deployment on the real broker tells of it."""

import json

from tests.web.calls import call, samples


def test_misfits_reach_the_log_the_status_and_the_metrics_and_go_once_mended(deployment):
    client = deployment.client
    for n in range(40):
        client.item(f"00{n}", {"tags": f"['a', 't{n}']"})
        client.user(f"user-{n}", {"likes": f"private,t{n}"})
    for n in range(40):
        client.impression(f"user-{n}", [n])
        client.click(f"user-{n}", f"{n}.0")
    client.flush()
    deployment.start(horizon="1s")

    def misfits(count):
        return deployment.wait_for(
            lambda: len((now := deployment.status()).misfits) == count and now
        )

    found = misfits(4)
    assert (found.items_with_attributes, found.users_with_attributes, found.join_rate) == (0, 1, 0)
    words = "of the shown items have", "shown other items only", "attribute 'tags'", "'likes'"
    assert all(word in text for word, text in zip(words, found.misfits, strict=True))
    deployment.wait_for(lambda: all(word in deployment.log() for word in words))
    assert "private" not in json.dumps(found.misfits) + deployment.log()
    gauges = samples(call(deployment.url(), "/metrics").text)
    assert (gauges["freshrank_items_with_attributes"], gauges["freshrank_misfits"]) == (0, 4)
    assert "Does not fit: Only 0.0% of the shown items" in deployment.command("status").stdout

    for n in range(40):
        client.remove_item(f"00{n}")
        client.item(n, {"tags": ["a", f"t{n}"]})
        client.user(f"user-{n}", {"likes": ["private", f"t{n}"]})
    client.flush()
    misfits(2)
    assert deployment.log().count("of the shown items have") == 1
