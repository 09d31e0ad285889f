from freshrank.embedded.saved_state import engine_for
from freshrank.inputs.files import read_log
from freshrank.messages import ItemUpdate
from freshrank.schema.events import keys_of, tokens_of
from tests.driver import small_settings


def test_a_replays_catalogue_holds_the_last_items_that_fit_and_takes_updates(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,ts,click\nann,a,0,1\n")
    items = {"a": {"topic": "x"}, "b": {"size": 2}, "c": {}, "d": {"topic": ["y", "z"]}}
    settings = small_settings(model="ftrl", max_catalogue=3)
    with engine_for(settings, read_log(tmp_path / "log.csv"), items) as engine:
        engine.update_items([ItemUpdate("c", {"topic": "new"})])
        found = engine.catalogue.attributes(keys_of(items))
    expected = [{}, items["b"], {"topic": "new"}, items["d"]]
    assert [found.row(row).tolist() for row in range(4)] == [
        tokens_of("item", one) for one in expected
    ]
