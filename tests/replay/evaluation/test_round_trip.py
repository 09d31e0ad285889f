"""freshrank's own lists are shown to simulated users, sent back, dumped and evaluated."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank import Learner
from freshrank.cli import app
from freshrank.config import load_settings
from freshrank.replay.evaluation.run import Question, evaluate, read_for
from tests import logged_worlds
from tests.logged_worlds import SERVING, World, shuffled


class Dumping(Learner):
    """Keeps what a `Client` would have written, as `kcat -J` prints it."""

    def _accept(self, topic, message, encoded):
        super()._accept(topic, message, encoded)
        record = {"topic": topic, "partition": 0, "offset": len(self.dump)}
        self.dump.append(record | {"payload": encoded.decode()})


@pytest.fixture(scope="module")
def served():
    world, learner = World(0, 1200), Dumping(**SERVING)
    learner.dump = []
    return world, logged_worlds.served(world, learner), learner.dump


def saved(records):
    with Path("dump.jsonl").open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return "dump.jsonl"


def test_a_dump_of_the_native_topics_gives_the_truth(served):
    world, published, dump = served
    settings = load_settings(**SERVING)
    files, design = read_for(Question(), settings, saved(dump))
    np.testing.assert_array_equal(design.slates.propensity, published["propensity"].to_numpy())
    assert not any(files.log.contexts)
    assert not any(chunk["features"].count() for chunk in files.log.events(0))
    found, lists = evaluate(Question(), settings, files, design)
    assert found.design == "explored"
    for name, choices in lists.choices.items():
        truth = world.truth(published, design, choices.judged, choices.item)
        rate = found.contenders[name].rates["click"]["doubly_robust"]
        assert rate.low < truth < rate.high < rate.low + 0.2


@pytest.mark.parametrize("named", [None, "sources", "log"])
def test_a_teams_own_topic_carries_them_too(served, named):
    _, published, dump = served
    field = "p" if named else "propensity"
    views = (json.loads(one["payload"]) for one in dump if one["topic"] == "impressions")
    records = [
        {"user": view["user"], "ts": view["ts"], "cards": list(map(card, view["items"]))}
        for view in views
        for card in [
            lambda x: {"id": x} if type(x) is str else {"id": x["item"], field: x["propensity"]}
        ]
    ]
    source = {"topic": "views", "items": "cards[].id"}
    settings = load_settings(
        sources={
            "impressions": source | ({"propensity": "cards[].p"} if named == "sources" else {})
        },
        log={"columns": {"propensity": "cards[].p"}} if named == "log" else None,
    )
    design = read_for(Question(), settings, saved(records))[1]
    np.testing.assert_array_equal(design.slates.propensity, published["propensity"].to_numpy())


def test_the_command_opens_with_its_conclusion():
    shuffled(World(0, 2000)).rename({"propensity": "chance"}).write_csv("log.csv")
    flags = [
        "evaluate",
        "log.csv",
        "--model",
        "ftrl",
        "--column",
        "propensity=chance",
        "--top",
        "2",
    ]
    text, as_json = (CliRunner().invoke(app, flags + more).stdout for more in ([], ["--json"]))
    found = json.loads(as_json)
    assert " ".join(text.split()).startswith(found["conclusion"])
    rate = found["contenders"]["ftrl"]["rates"]["click"]["doubly_robust"]
    assert f"top 2 places, ftrl would have had a click rate of {rate['value']:.1%}" in text
    assert "more clicks in 100 than the logged order" in found["conclusion"]
    assert max(map(len, text.splitlines())) <= 80
