"""A user's values, recovered from the tokens that are all that their record holds of them."""

import math
from functools import cache, lru_cache

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.rules.columns import bits_of, identity_of
from freshrank.rules.values import number_in
from freshrank.schema.keys import keys_of
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK

_EXACT = 1 << 24  # a float32 holds every whole number up to here
_SEARCHED = 1 << 41  # epoch milliseconds lie below this until 2039
_HASHED_AT_ONCE = 2048


@lru_cache(maxsize=1 << 14)
def words_in(tokens: tuple[int, ...], ordered: bool) -> tuple[int, ...]:
    """The words of one field's values. A large number is worked out only if it is `ordered`."""
    words: list[int] = []
    for before, token in zip((NUMBER, *tokens), tokens, strict=False):
        if not token & NUMBER:
            words += token, bits_of(math.nan)
            continue
        rank = (token & VALUE_MASK) - (1 << 31)
        near = np.int32(abs(rank)).view(np.float32) * np.float32(-1 if rank < 0 else 1)
        # A whole number has two tokens: the hash of its digits, and then this one.
        identity, is_paired = before & VALUE_MASK, not before & NUMBER
        if is_paired and abs(near) >= _EXACT:
            if ordered and len(tokens) == 2:
                words[-1] = bits_of(_whole(near, identity))
        elif is_paired and identity == identity_of(float(near)):
            words[-1] = bits_of(float(near))
        else:
            number = float(str(near))  # the shortest decimal that rounds to it, such as 19.99
            words += token & FIELD_MASK | identity_of(number), bits_of(number)
    for at in range(1, len(words), 2):
        if words[at] == bits_of(math.nan):
            words[at] = bits_of(_number_written_as(words[at - 1] & VALUE_MASK))
    return tuple(words)


def _whole(near: np.float32, identity: int) -> float:
    """Of the whole numbers that round to `near`, the one with that hash. The round ones first."""
    reach = int(np.spacing(abs(near))) // 2
    low, high = int(near) - reach, int(near) + reach + 1
    if abs(near) < _SEARCHED:
        starts = range(low, high, _HASHED_AT_ONCE)
        runs = (range(start, min(start + _HASHED_AT_ONCE, high)) for start in starts)
        for run in (range(low + -low % 1000, high, 1000), *runs):
            if len(found := np.flatnonzero(keys_of(map(str, run)) & VALUE_MASK == identity)):
                return run[int(found[0])]
    return float(near)


def _number_written_as(identity: int) -> float:
    identities, numbers = _usual_numerals()
    at = min(int(identities.searchsorted(identity)), len(identities) - 1)
    return float(numbers[at]) if identities[at] == identity else math.nan


@cache
def _usual_numerals() -> tuple[Array, Array]:
    """A text leaves only its hash. These are the sorted hashes of truths, counts, prices, days."""
    truths = [*("true", "True", "TRUE"), *("false", "False", "FALSE")]
    texts = [*map(str, range(-999, 100_000)), *(f"{n / 10:.1f}" for n in range(10_000))]
    texts += (f"{n // 100}.{n % 100:02}" for n in range(100_000))
    days = np.arange("1900-01-01", "2100-01-01", dtype="datetime64[D]")
    identities = keys_of(truths + texts + days.astype(str).tolist()) & VALUE_MASK
    numbers = [*map(number_in, truths), *map(float, texts)]
    order = identities.argsort()
    return identities[order], np.append(numbers, days.astype("datetime64[ms]").astype(float))[order]
