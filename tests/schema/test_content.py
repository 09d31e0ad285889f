import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Ragged
from freshrank.models.content.blocks import find_blocks, read_vectors
from freshrank.schema.content import BLOCK, MAX_WORDS, words_of
from freshrank.schema.declared import Declared
from freshrank.schema.events import MAX_TOKENS, tokens_of

DECLARED = Declared.of({"title": "text", "body": "text"} | dict.fromkeys("abcd", "vector"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("The Straße, the STRASSE!", "the strasse"),
        ("Cafe\u0301\u00a0café ２４", "café 24"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
        ("東京タワー、猫 in東京", "東京 京タ タワ ワー 猫 in"),
        (["Привет", None, 1984], "привет 1984"),
        ("?!", ""),
    ],
)
def test_words_in_any_script(text, words):
    assert words_of(text) == words.split()


def test_a_long_description_takes_nothing_from_the_title_or_the_plain_attributes():
    short = {"Title": "one two three", "tag": "x"}
    tokens = tokens_of("item", short | {"body": " ".join(map(str, range(9999)))}, DECLARED)
    assert tokens[:4] == tokens_of("item", short, DECLARED)[:4]
    assert sum(token < BLOCK for token in tokens) == MAX_WORDS


def test_the_largest_attributes_just_fit():
    values = dict.fromkeys("abcd", [0.5] * 4096) | {"seen": list(range(256))}
    values["body"] = " ".join(map(str, range(99)))
    assert DECLARED.fault("it", values) is None
    assert len(tokens_of("user", values, DECLARED)) == MAX_TOKENS


def kept(*vectors):
    tokens = Ragged.of([tokens_of("item", {"a": one}, DECLARED) for one in vectors])
    return read_vectors(tokens, find_blocks(tokens))[0]


@pytest.mark.parametrize("scale", [1e-20, 1, 2**10 - 1e-9, 1e29])
def test_a_vector_keeps_four_digits_at_any_scale(scale):
    vector = scale * np.array([1, -1, 0.123456, 0, -0.5])
    np.testing.assert_allclose(kept(vector.tolist())[0], vector, atol=1.3e-4 * scale)


def test_a_long_vector_is_folded_and_keeps_its_cosines():
    a, b = np.random.default_rng(0).normal(size=(2, 4096))
    ours = kept(a.tolist(), (a + b).tolist())
    assert ours.shape == (2, 512)
    assert np.corrcoef(ours)[0, 1] == pytest.approx(0.5**0.5, abs=0.06)


@pytest.mark.parametrize(
    "text", ["[0.5, -2, 3e-1]", "0.5|-2|.3", "{0.5,-2,0.3}", "[ 0.5 -2.\n 0.3]"]
)
def test_a_vector_may_be_written_as_text(text):
    assert np.array_equal(kept(text), kept([0.5, -2, 0.3]))


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ({"a": [0.5] * 4097}, "it has 4,097 numbers; the limit is 4,096"),
        ({"A": [0.5, None]}, "`A` is declared as a vector, but it holds a null or NaN"),
        ({"a": [0.5, float("nan")]}, "it holds nan"),
        ({"a": [0.5, 1e31]}, "give finite numbers"),
        ({"a": [True]}, "it holds True"),
        ({"a": "0,5|0,2"}, "no list of numbers"),
        ({"a": "[0.1 ... 0.3]"}, "no list of numbers"),
        ({"my.emb": [0.5] * 384}, 'declare "my.emb" = "vector" under [attributes]'),
    ],
)
def test_a_bad_vector_is_named_with_its_fault(values, fault):
    assert fault in DECLARED.fault("it", values)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"title": "words"}, "text"),
        ({"item.title": "text"}, "write 'title'"),
        ({"Emb": "text", "emb": "vector"}, "both text and vector"),
        (dict.fromkeys("abcde", "vector"), "the limit is 4"),
    ],
)
def test_bad_declarations_are_refused(given, message):
    with pytest.raises(FreshrankError, match=message):
        load_settings(attributes=given)
