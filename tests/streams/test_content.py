"""Text and vectors through the real broker."""

import json

import numpy as np

from tests.web.calls import call

CENTRES = np.random.default_rng(0).normal(size=(2, 384))


def test_a_worker_reads_the_items_as_the_trainer_declares_them(deployment):
    client, rng = deployment.client, np.random.default_rng(1)
    for n in range(104):
        client.item(n, {"emb": 5 + CENTRES[n % 2] + rng.normal(size=384)})
    client.remove_item(102)
    client.item("other", {"undeclared": rng.normal(size=384)})
    client.flush()
    deployment.start("worker", role="worker")  # to which every item is a dead letter
    deployment.start("trainer", role="trainer", attributes=json.dumps({"emb": "vector"}))
    for n in range(100):
        client.impression(f"user-{n}", [n])
        if n % 2:
            client.click(f"user-{n}", n)
    deployment.wait_until_learned(100, 50)

    def tells_the_topics_apart():
        answer = call(deployment.url("worker"), "/rank", {"user": "new", "items": [100, 101, 102]})
        chances = {one["item"]: one["p_click"] for one in answer.json.get("items", ())}
        return chances.get("101", 0) - chances.get("100", 1) > 0.2 and answer.json

    assert deployment.wait_for(tells_the_topics_apart)["dropped"][0]["item"] == "102"
    (letter,) = client.dead_letters(follow=False)
    assert 'declare undeclared = "vector"' in letter.reason
