"""A trainer's whole state as one immutable safetensors file."""

import os
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from xxhash import xxh3_64_hexdigest

from freshrank.core.progress import Tally
from freshrank.core.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.formats import FORMAT, check_format


class Manifest(msgspec.Struct):
    format: int
    shape: dict[str, str]
    version: int
    tally: Tally


def save(trainer: Trainer, path: Path) -> str:
    """Write the file durably, and return its checksum."""
    knowledge = trainer.knowledge
    manifest = Manifest(FORMAT, knowledge.shape, knowledge.version, trainer.tally)
    described = {"manifest": np.frombuffer(msgspec.json.encode(manifest), np.uint8)}
    content = safetensors.numpy.save(trainer.snapshot() | described)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return xxh3_64_hexdigest(content)


def restore(trainer: Trainer, path: Path, checksum: str) -> None:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FreshrankError(
            f"cannot read the checkpoint {path}: {error.strerror}. It holds the model; put it "
            "back, or start afresh with another --prefix and --state."
        ) from error
    if xxh3_64_hexdigest(content) != checksum:
        raise FreshrankError(f"the checkpoint {path} is damaged; restore it from a backup")
    arrays = safetensors.numpy.load(content)
    manifest = msgspec.json.decode(arrays["manifest"].tobytes(), type=Manifest)
    check_format(manifest.format, f"the checkpoint {path}")
    trainer.knowledge.check_shape(manifest.shape, f"the checkpoint {path}")
    trainer.restore(arrays, manifest.tally)
    trainer.knowledge.version = manifest.version
