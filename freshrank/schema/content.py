"""The tokens of the attributes that are declared as text or as vectors.

These tokens are negative, and follow a row's plain ones. First come the words. Then each vector,
and the words together, have a block: a header, room for what the encoder makes of it, and its
numbers, four to a token.
"""

import math
import unicodedata
from contextlib import suppress
from functools import lru_cache
from itertools import islice, zip_longest

import numpy as np
import regex
from xxhash import xxh3_64_intdigest

from freshrank.kernels.columns import Array, Ragged
from freshrank.messages import Attributes, Value
from freshrank.schema.declared import MAX_LENGTH, MAX_VECTORS, Declared, vector_of
from freshrank.schema.spelling import normal_name, normal_text
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK
from freshrank.schema.vocabulary import VOCABULARY

MAX_WIDTH = 512  # of a vector's numbers are kept; a longer one is folded
MAX_WORDS = 64  # distinct ones, shared evenly among a row's texts
_MAX_CHARACTERS = 2000  # that are searched for them

WORD = -(1 << 63)  # a word is this and its category token
BLOCK = WORD | NUMBER
LANES, LANE_BITS = 4, 15
ROOM = 36  # lanes
# Below its field, a header has these: a flag, the power of 2 of its numbers' unit, and their count.
ENCODED, POWER_SHIFT, POWER_BIAS, LENGTH_MASK = 1 << 39, 16, 256, (1 << 16) - 1
WORDS = ""  # the name of the words' block, which has no numbers
MAX_TOKENS = MAX_WORDS + (1 + MAX_VECTORS) * (1 + ROOM // LANES) + MAX_VECTORS * MAX_WIDTH // LANES

# Scripts that are written without spaces are cut into overlapping pairs of characters.
_UNSPACED = r"[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\w&&{_UNSPACED}]"
_WORDS = regex.compile(
    rf"(?V1)([\w--{_UNSPACED}]+)|(?=({_LETTER}{{2}})).|(?<!{_LETTER})({_LETTER})"
)
_SHIFTS = LANE_BITS * np.arange(LANES)


def words_of(value: Value | list[Value]) -> list[str]:
    """The distinct words of a text's beginning, without their case."""
    parts = value if isinstance(value, list) else [value]
    text = " ".join(str(part) for part in parts if part is not None and part == part)
    text = unicodedata.normalize("NFKC", normal_text(text[:_MAX_CHARACTERS])).casefold()
    return list(dict.fromkeys(map("".join, _WORDS.findall(text))))


def content_tokens(side: str, values: Attributes, declared: Declared) -> list[int]:
    """Of the declared attributes among `values`. A vector that has a fault gets none."""
    own = sorted({normal_name(name): value for name, value in values.items()}.items())
    texts = [
        [_word(f"{side}.{name}", word) for word in words_of(value)[:MAX_WORDS]]
        for name, value in own
        if name in declared.texts
    ]
    # The shortest first, so that a title leads, and a description never takes its place.
    texts.sort(key=len)
    in_turns = (word for turn in zip_longest(*texts) for word in turn if word)
    kept = set(islice(in_turns, MAX_WORDS))
    found = [word for text in texts for word in text if word in kept]
    if found:
        found += _block(field_of(side, WORDS), np.zeros(0))
    for name, value in own:
        # Zeros are how pipelines say that there is no vector.
        with suppress(ValueError):  # it was accepted before it was declared
            if name in declared.vectors and (numbers := vector_of(value)).any():
                found += _block(field_of(side, name), numbers)
    return found


def plain_tokens(tokens: Ragged) -> Ragged:
    kept = np.flatnonzero(tokens.values >= 0)
    return Ragged(kept.searchsorted(tokens.starts), tokens.values[kept])


def field_of(side: str, name: str) -> int:
    """The field bits of that attribute's tokens."""
    return xxh3_64_intdigest(f"{side}.{name}".encode()) >> 1 & FIELD_MASK


def random_signs(count: int) -> Array:
    """The same 1s and -1s in every process and release."""
    hashes = np.array([xxh3_64_intdigest(b"", seed) for seed in range(-(-count // 64))], "<u8")
    return np.unpackbits(hashes.view(np.uint8))[:count].astype(np.float32) * 2 - 1


_FOLD = random_signs(MAX_LENGTH)


@lru_cache(maxsize=1 << 16)
def _word(field: str, word: str) -> int:
    side, name = field.split(".", 1)
    token = WORD | field_of(side, name) | xxh3_64_intdigest(word.encode()) >> 1 & VALUE_MASK
    VOCABULARY.note(token, field, word)
    return token


def _block(field: int, numbers: Array) -> list[int]:
    length = len(numbers)
    if length > MAX_WIDTH:  # a count sketch, which keeps dot products on average
        numbers = np.bincount(np.arange(length) % MAX_WIDTH, numbers * _FOLD[:length])
    largest = np.abs(numbers).max(initial=0) * 1.001  # which must not round up to the sign
    power = max(math.frexp(largest)[1] - (LANE_BITS - 1), -POWER_BIAS)
    lanes = np.zeros(ROOM + len(numbers) + -len(numbers) % LANES, np.int64)
    lanes[ROOM : ROOM + len(numbers)] = np.rint(np.ldexp(numbers, -power))
    packed = ((lanes & (1 << LANE_BITS) - 1).reshape(-1, LANES) << _SHIFTS).sum(1) | BLOCK
    return [BLOCK | field | power + POWER_BIAS << POWER_SHIFT | length, *packed.tolist()]
