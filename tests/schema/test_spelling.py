"""Texts that read the same are one category, to the models and to rules."""

import sys
import unicodedata

import numpy as np
import pytest

from freshrank.schema import tokens
from freshrank.schema.attribute_columns import AttributeColumns, Field, tokens_of_each
from freshrank.schema.declared import Declared
from freshrank.schema.events import tokens_of
from freshrank.schema.keys import key_of
from freshrank.schema.spelling import normal_text
from tests.embedded.conftest import new_learner

__all__ = ["new_learner"]

PLAIN = "Zoé Roy"
OTHERS = ["Zoe\u0301 Roy", "Zoé\xa0Roy", "Zoé\u202fRoy", "\ufeffZo\xadé R\u200boy\u200e"]
OTHERS += ["Zoe\u200b\u0301 Roy"]


def test_every_space_of_unicode_becomes_a_plain_one():
    spaces = [chr(n) for n in range(sys.maxunicode) if unicodedata.category(chr(n)) == "Zs"]
    assert set(map(normal_text, spaces)) == {" "}


@pytest.mark.parametrize(
    "text", [PLAIN, " Two  Spaces\t", "x²", "ＡＢ", "می\u200cروم", "👩\u200d🍳"]
)
def test_text_that_is_normal_keeps_its_token(text):
    expected = tokens.category(key_of("item.author"), key_of(text))
    assert tokens_of("item", {"author": text}) == [expected]


@pytest.mark.parametrize("other", OTHERS)
def test_a_name_a_category_and_words_have_the_same_tokens_in_any_spelling(other):
    for declared in Declared(), Declared(texts=frozenset([PLAIN.lower()])):
        expected = tokens_of("item", {PLAIN: PLAIN}, declared)
        assert expected
        for value in other, [other]:
            assert tokens_of("item", {other: value}, declared) == expected
            columns = AttributeColumns(["a"], {other: Field([value], np.zeros(1, int))})
            assert tokens_of_each("item", columns, declared).row(0).tolist() == expected


def listed(learner, **request):
    return {entry.item for entry in learner.recommend("ann", **request).items}


def test_rules_compare_the_normal_spelling(new_learner):
    learner = new_learner(surfaces={"varied": {"max_per": {"cre\u0301ateur": 2}}})
    for number, author in enumerate([PLAIN, *OTHERS, "Kim"]):
        learner.item(f"i{number}", {"créateur": author})
    learner.user("ann", {"likes": OTHERS[0]})
    hers = {f"i{number}" for number in range(1 + len(OTHERS))}
    for value in f"'{PLAIN}'", f"'{OTHERS[1]}'", "user.likes", "context.by":
        where = f'item."CRE\u0301ATEUR" = {value}'
        assert listed(learner, where=where, context={"by": OTHERS[2]}) == hers
    assert len(listed(learner, surface="varied") & hers) == 2


def test_ids_keep_their_spelling_and_rules_can_name_them(new_learner):
    learner, odd = new_learner(), OTHERS[0]
    for item in odd, OTHERS[1], "b":
        learner.item(item, {})
    assert listed(learner) == {odd, OTHERS[1], "b"}
    assert listed(learner, where=f"item.id = '{odd}'") == {odd}
    assert listed(learner, where="item.id IN context.cart", context={"cart": [odd]}) == {odd}
