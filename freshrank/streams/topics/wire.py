"""The messages on `examples` and `models`: columns as raw bytes inside MessagePack."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from freshrank.errors import FreshrankError
from freshrank.kernels.columns import flatten, unflatten
from freshrank.kernels.tables import Snapshot
from freshrank.schema.examples import Examples
from freshrank.schema.formats import EXAMPLES, MODELS, Versioned
from freshrank.schema.tensor_file import pieces

_MAX_STEPS = 4096
_MAX_BYTES = 4 << 20
CHUNK_BYTES = 512 << 10  # of a model: the least that a transaction must carry in time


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
    message = EXAMPLES.decode(raw, _ExamplesMessage, topic)
    if message.history != history:
        raise FreshrankError(
            f"a worker writes to {topic} with history = {message.history}, but the trainer has "
            f"{history}; give every process the same settings"
        )
    arrays = {name: np.frombuffer(column, np.uint8) for name, column in message.columns.items()}
    like = Examples.none(history)
    steps, views = unflatten(arrays, "steps", like.steps), unflatten(arrays, "views", like.views)
    return Announced(Examples(steps, views, message.item_names), message.clock, message.idle)


class ModelChunk(Versioned):
    """Part of one version: its changed rows since `base` or, with no base, all of its rows."""

    version: int
    base: int | None
    index: int
    count: int
    shape: dict[str, str]
    content: bytes
    closed_ms: int | None = None  # when the oldest window closed that is new in this version
    outdates: int = 0  # published lists from versions below this must be made anew
    report: bytes = b""  # the trainer's as of this version, in the last chunk


def encode_model(
    rows: Snapshot,
    version: int,
    base: int | None,
    shape: dict[str, str],
    closed_ms: int | None = None,
    outdates: int = 0,
    report: bytes = b"",
) -> list[bytes]:
    content: Any = memoryview(b"".join(pieces(rows)))  # so that its parts are not copies
    parts = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
    chunks = [
        ModelChunk(
            MODELS.version, version, base, index, len(parts), shape, part, closed_ms, outdates
        )
        for index, part in enumerate(parts)
    ]
    chunks[-1].report = report
    return [msgspec.msgpack.encode(chunk) for chunk in chunks]


def decode_model(chunks: list[ModelChunk]) -> Snapshot:
    return safetensors.numpy.load(b"".join(chunk.content for chunk in chunks))
