from freshrank.events import key_of, keys_of, tokens_of
from freshrank.messages import ItemUpdate
from freshrank.state.catalogue import Catalogue


def catalogue_of(*updates, cap=1000):
    catalogue = Catalogue(cap)
    for update in updates:
        catalogue.update(update)
    return catalogue


def test_the_latest_attributes_win_and_an_unknown_item_has_none():
    catalogue = catalogue_of(ItemUpdate(7, {"tag": "old", "n": 1}), ItemUpdate("7", {"tag": "new"}))
    found = catalogue.attributes(keys_of(["7", "unknown", "7"]))
    expected = tokens_of("item", {"tag": "new"})
    assert [found.row(row).tolist() for row in range(3)] == [expected, [], expected]


def test_a_removed_item_is_gone_until_it_is_listed_again():
    catalogue = catalogue_of(ItemUpdate("a"), ItemUpdate("b"), ItemUpdate("a", removed=True))
    assert (list(catalogue.removed), catalogue.name(key_of("a"))) == ([key_of("a")], None)
    catalogue.update(ItemUpdate("a"))
    assert (list(catalogue.removed), catalogue.newest(5)) == ([], keys_of("ab").tolist())


def test_an_update_does_not_make_an_item_new_again():
    catalogue = catalogue_of(ItemUpdate("a"), ItemUpdate("b"), ItemUpdate("a", {"likes": 2}))
    assert catalogue.newest(1) == [key_of("b")]


def test_past_its_caps_the_catalogue_drops_its_oldest_entries():
    catalogue = catalogue_of(*(ItemUpdate(name, removed=name > "c") for name in "abcxyz"), cap=2)
    assert catalogue.newest(9) == keys_of("cb").tolist()
    assert list(catalogue.removed) == keys_of("yz").tolist()
