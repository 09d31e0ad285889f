"""The messages on `examples`: columns as raw bytes inside MessagePack."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from freshrank.kernels.columns import flatten, unflatten
from freshrank.migration.examples import upgrade_examples
from freshrank.schema.examples import Examples
from freshrank.schema.formats import EXAMPLES, Versioned

_MAX_STEPS = 4096
_MAX_BYTES = 4 << 20


class Announced(NamedTuple):
    """Examples, with what their partition says about those still to come."""

    examples: Examples
    clock: int  # none will be earlier
    idle: bool  # none is on its way


class _ExamplesMessage(Versioned):
    clock: int
    idle: bool
    history: int
    columns: dict[str, bytearray]
    item_names: dict[int, str]


def encode_examples(announced: Announced) -> Iterator[bytes]:
    """One message or, for many examples, several."""
    examples, steps = announced.examples, len(announced.examples.steps)
    arrays = flatten(examples.steps, "steps") | flatten(examples.views, "views")
    arrays |= flatten(examples.features, "features")
    size = sum(array.nbytes for array in arrays.values())
    if steps <= 1 or (steps <= _MAX_STEPS and size <= _MAX_BYTES):
        columns: dict[str, Any] = {name: array.data for name, array in arrays.items()}  # no copy
        history = examples.views.history.shape[2]
        yield msgspec.msgpack.encode(
            _ExamplesMessage(
                EXAMPLES.version,
                announced.clock,
                announced.idle,
                history,
                columns,
                examples.item_names,
            )
        )
        return
    stride = min(_MAX_STEPS, (steps + 1) // 2)
    for start in range(0, steps, stride):
        part = announced._replace(examples=examples.between(start, start + stride))
        if start + stride < steps:
            part = part._replace(clock=int(part.examples.steps["at"][-1]), idle=False)
        yield from encode_examples(part)


def decode_examples(raw: bytes | None, history: int, topic: str) -> Announced:
    """`history` is the trainer's. The worker may have had another."""
    message = EXAMPLES.decode(raw, _ExamplesMessage, topic, upgrade_examples)
    arrays = {name: np.frombuffer(column, np.uint8) for name, column in message.columns.items()}
    like = Examples.none(message.history)
    steps, views = unflatten(arrays, "steps", like.steps), unflatten(arrays, "views", like.views)
    features = unflatten(arrays, "features", like.features)
    return Announced(
        Examples(steps, views.with_history(history), message.item_names, features),
        message.clock,
        message.idle,
    )
