"""A trainer's whole state as one immutable safetensors file, at a path or an fsspec URL."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import fsspec
import msgspec
import numpy as np
import safetensors.numpy
from fsspec.implementations.local import LocalFileSystem
from xxhash import xxh3_64, xxh3_64_hexdigest

from freshrank.core.fingerprint import Fingerprint
from freshrank.core.training import carry_over
from freshrank.core.training.progress import Tally
from freshrank.core.training.roster import Roster
from freshrank.core.training.stored import Earlier, Stored, UnreadableError
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels.slices import sliced
from freshrank.kernels.tables import Snapshot
from freshrank.migration import models as migration
from freshrank.migration.weights import upgrade_rows
from freshrank.schema.formats import MODELS
from freshrank.schema.tensor_file import TensorFile

# An object store has no folders. Asked to make one, its driver may try to create the bucket.
_IN_BUCKET = re.compile(r"(^|::)(s3a?|gc?s|abfss?|az|oss|oci)://")


class Manifest(msgspec.Struct):
    """What a checkpoint says of itself, as JSON beside its tables."""

    format: int
    fingerprint: Fingerprint
    version: int
    tally: Tally
    roster: Roster = msgspec.field(default_factory=Roster)


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    try:
        system, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise FreshrankError(f"cannot keep checkpoints at {url}: {error}") from error
    return system, path


def save(trainer: Trainer, url: str) -> str:
    """Write the file durably, and return its checksum."""
    bundle, (tables, rows) = trainer.bundle, trainer.state()
    manifest = Manifest(
        MODELS.version, bundle.fingerprint, bundle.version, trainer.tally, trainer.roster
    )
    described = {"manifest": np.frombuffer(msgspec.json.encode(manifest), np.uint8)}
    return _write(TensorFile({**sliced(tables), **rows, **described}), url)


def write(content: bytes, url: str) -> str:
    return _write([memoryview(content)], url)


def _write(parts: Iterable[memoryview], url: str) -> str:
    (system, path), checksum = locate(url), xxh3_64()
    try:
        if not _IN_BUCKET.search(url):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        with system.open(path, "wb") as file:
            for part in parts:
                file.write(part)
                checksum.update(part)
            if isinstance(system, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        with suppress(OSError):
            system.rm_file(path)
        raise FreshrankError(
            f"cannot write the checkpoint {url}: {error.strerror or error}. Nothing is lost: make "
            "room or fix the access, and start again."
        ) from error
    return checksum.hexdigest()


def verified(url: str, checksum: str) -> bytes:
    system, path = locate(url)
    try:
        content: bytes = system.cat_file(path)
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise UnreadableError(f"cannot read the checkpoint {url}: {reason}") from error
    if xxh3_64_hexdigest(content) != checksum:
        raise UnreadableError(f"the checkpoint {url} is damaged")
    return content


def read(url: str, checksum: str) -> tuple[Manifest, Snapshot]:
    """A whole checkpoint of any release, in today's format."""
    rows = safetensors.numpy.load(verified(url, checksum))
    fields = msgspec.json.decode(rows.pop("manifest").tobytes())
    if MODELS.is_older(fields["format"], f"the checkpoint {url}"):
        rows, fields = upgrade_rows(rows, fields), migration.upgrade_manifest(fields)
    return msgspec.convert(fields, Manifest), rows


def load(url: str, checksum: str) -> Stored:
    manifest, rows = read(url, checksum)
    return Stored(manifest.fingerprint, manifest.tally, rows, manifest.version, manifest.roster)


def earlier(url: str, checksum: str, fingerprint: Fingerprint, rankers: list[str]) -> Earlier:
    return Earlier(fingerprint, partial(load, url, checksum), rankers)


def restore(trainer: Trainer, url: str, checksum: str) -> list[str]:
    """Load a new trainer, and say what a change of settings has cost."""
    return carry_over.restore(trainer, load(url, checksum))
