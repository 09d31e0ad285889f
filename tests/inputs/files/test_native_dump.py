import json

from freshrank.config import load_settings
from freshrank.inputs.files import read_log

T = 1_767_225_600_000
RECORDS = [
    ("items", {"item": "a", "attributes": {"author": "kim"}}),
    ("users", {"user": "ann", "attributes": {"age": 30}}),
    ("impressions", {"user": "ann", "id": "i1", "items": ["a", {"item": "b", "propensity": 0.1}]}),
    ("clicks", {"user": "ann", "item": "b", "impression": "i1"}),
    ("dislikes", {"user": "ann", "item": "a"}),
    ("actions", {"type": "like", "user": "ann", "item": "b"}),
]


def test_a_dump_of_the_native_topics_needs_no_mapping(tmp_path):
    lines = (
        {
            "topic": f"shop-{topic}",
            "partition": 0,
            "offset": 0,
            "ts": T + at,
            "payload": json.dumps(x),
        }
        for at, (topic, x) in enumerate(RECORDS)
    )
    (path := tmp_path / "dump.jsonl").write_text("\n".join(map(json.dumps, lines)))
    log = read_log(path, load_settings(prefix="shop", feedback={"like": {}}))
    assert (log.counts, log.actions) == ((2, 1, 1), {"like": 1})
    assert log.shown.select("item", "position", "ts").rows() == [("a", 0, T + 2), ("b", 1, T + 2)]
    assert (log.listing.items, log.listing.users) == (
        {"a": {"author": "kim"}},
        {"ann": {"age": 30}},
    )
