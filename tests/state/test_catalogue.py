from random import Random

import pytest

from freshrank.messages import ItemUpdate
from freshrank.schema.events import tokens_of
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.catalogue import Catalogue


def catalogue_of(*updates, cap=1000):
    catalogue = Catalogue(cap)
    for update in updates:
        catalogue.update(update)
    return catalogue


def removed(catalogue):
    return [key for key in catalogue.removed.used.tolist() if key]


def test_the_latest_attributes_win_and_an_unknown_item_has_none():
    catalogue = catalogue_of(ItemUpdate(7, {"tag": "old", "n": 1}), ItemUpdate("7", {"tag": "new"}))
    found = catalogue.attributes(keys_of(["7", "unknown", "7"]))
    expected = tokens_of("item", {"tag": "new"})
    assert [found.row(row).tolist() for row in range(3)] == [expected, [], expected]


def test_a_removed_item_is_gone_until_it_is_listed_again():
    catalogue = catalogue_of(ItemUpdate("a"), ItemUpdate("b"), ItemUpdate("a", removed=True))
    assert (removed(catalogue), catalogue.name(key_of("a"))) == ([key_of("a")], None)
    catalogue.update(ItemUpdate("a"))
    assert (removed(catalogue), catalogue.newest(5).tolist()) == ([], keys_of("ab").tolist())


def test_an_update_does_not_make_an_item_new_again():
    catalogue = catalogue_of(ItemUpdate("a"), ItemUpdate("b"), ItemUpdate("a", {"likes": 2}))
    assert catalogue.newest(1).tolist() == [key_of("b")]


def test_past_its_caps_the_catalogue_drops_its_oldest_entries():
    catalogue = catalogue_of(*(ItemUpdate(name, removed=name > "c") for name in "abcxyz"), cap=2)
    assert catalogue.newest(9).tolist() == keys_of("cb").tolist()
    assert removed(catalogue) == keys_of("yz").tolist()


@pytest.mark.parametrize(("cap", "removals"), [(40, 0.1), (1000, 0.1), (1000, 0.7)])
def test_it_matches_two_dictionaries_through_growth_and_packing(cap, removals):
    random, catalogue, listed, gone = Random(0), Catalogue(cap), {}, {}
    names = [str(number) for number in range(300)]
    for step in range(3000):
        name, attributes = random.choice(names), {"tags": list(range(random.randrange(9)))}
        update = ItemUpdate(name, attributes, removed=random.random() < removals)
        catalogue.update(update)
        joined, left = (gone, listed) if update.removed else (listed, gone)
        joined[name] = tokens_of("item", attributes)
        left.pop(name, None)
        if len(joined) > cap:
            del joined[next(iter(joined))]
        if step % 100 == 0:
            found = catalogue.attributes(keys_of(names))
            for row, name in enumerate(names):
                assert found.row(row).tolist() == listed.get(name, [])
                assert catalogue.name(key_of(name)) == (name if name in listed else None)
                assert (key_of(name) in catalogue.removed) == (name in gone)
            assert catalogue.newest(300).tolist() == keys_of(reversed(listed)).tolist()
            assert removed(catalogue) == keys_of(gone).tolist()
