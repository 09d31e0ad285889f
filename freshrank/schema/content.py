"""The attributes that are declared as text or as vectors: their checks, and their tokens.

These tokens are negative, and follow a row's plain ones. First come the words. Then each vector,
and the words together, have a block: a header, room for what the encoder makes of it, and its
numbers, four to a token.
"""

import math
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, zip_longest
from typing import Literal, NamedTuple

import numpy as np
import regex
from xxhash import xxh3_64_intdigest

from freshrank.kernels.columns import Array, Ragged
from freshrank.messages import MAX_VALUES, Attributes, Value
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK
from freshrank.schema.vocabulary import VOCABULARY

AttributeType = Literal["text", "vector"]

MAX_VECTORS = 4  # declared
MAX_LENGTH = 4096  # numbers in a vector
MAX_WIDTH = 512  # of them are kept; a longer vector is folded
MAX_WORDS = 64  # distinct ones, shared evenly among a row's texts
_MAX_CHARACTERS = 2000  # that are searched for them
_LARGEST = 1e30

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


class Declared(NamedTuple):
    """The lower-case names of the attributes that hold text, and of those that hold vectors."""

    texts: frozenset[str] = frozenset()
    vectors: frozenset[str] = frozenset()

    @staticmethod
    def of(types: Mapping[str, AttributeType]) -> "Declared":
        texts = frozenset(name for name in types if types[name] == "text")
        return Declared(texts, frozenset(types) - texts)

    def holds(self, name: str) -> bool:
        return name.lower() in self.texts or name.lower() in self.vectors

    def fault(self, what: str, values: Attributes | None) -> str | None:
        """Why these attributes or this context, which are called `what`, cannot be used."""
        count = 0
        for name, value in (values or {}).items():
            if not self.holds(name):
                count += len(value) if isinstance(value, list) else 1
            elif name.lower() in self.vectors:
                try:
                    vector_of(value)
                except ValueError as error:
                    return f"`{name}` is declared as a vector, but {error}"
        if not values or count <= MAX_VALUES:
            return None
        plain = {name: value for name, value in values.items() if not self.holds(name)}
        return f"{what} has {count} values; the limit is {MAX_VALUES}{embedding_advice(plain)}"


UNDECLARED = Declared()


def embedding_advice(values: Attributes) -> str:
    """What to add to a refusal of too many values, if the longest list of them may be a vector."""
    lengths = {}
    for name, value in values.items():
        with suppress(ValueError):
            lengths[name] = len(vector_of(value)) if isinstance(value, list) else 0
    if max(lengths.values(), default=0) < 2:
        return ""
    return f". If it is an embedding, {how_to_declare(max(lengths, key=lengths.__getitem__))}"


def how_to_declare(name: str, kind: AttributeType = "vector") -> str:
    key = name[:60] if regex.fullmatch(r"[A-Za-z0-9_-]+", name) else f'"{name[:60]}"'
    return f'declare {key} = "{kind}" under [attributes]'


def vector_of(value: Value | list[Value]) -> Array:
    """A list of numbers, or text that lists them. It is empty for none. Raises `ValueError`."""
    parts: list[Value] | list[str]
    if isinstance(value, str):
        text = value.strip().strip("[](){}").strip()
        parts = text.split(next((mark for mark in "|;," if mark in text), None))
    else:
        parts = value if isinstance(value, list) else [] if value is None else [value]
        if not set(map(type, parts)) <= {int, float}:
            odd = next(one for one in parts if type(one) not in (int, float))
            raise ValueError(
                f"it holds {'a null or NaN' if odd is None else repr(odd)[:40]}; give only numbers"
            )
    if len(parts) > MAX_LENGTH:
        raise ValueError(f"it has {len(parts):,} numbers; the limit is {MAX_LENGTH:,}")
    try:
        numbers = np.array(parts, np.float64)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"it is no list of numbers ({str(error)[:80]})") from None
    if not np.abs(numbers).max(initial=0) <= _LARGEST:
        odd = numbers[~(np.abs(numbers) <= _LARGEST)][0]
        raise ValueError(f"it holds {odd}; give finite numbers, up to {_LARGEST:g}")
    return numbers


def words_of(value: Value | list[Value]) -> list[str]:
    """The distinct words of a text's beginning, without their case."""
    parts = value if isinstance(value, list) else [value]
    text = " ".join(str(part) for part in parts if part is not None and part == part)
    text = unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold()
    return list(dict.fromkeys(map("".join, _WORDS.findall(text))))


def content_tokens(side: str, values: Attributes, declared: Declared) -> list[int]:
    """Of the declared attributes among `values`. A vector that has a fault gets none."""
    own = sorted({name.lower(): value for name, value in values.items()}.items())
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
