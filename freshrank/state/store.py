"""Keys and values in RocksDB, with writes held back until they are committed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from rocksdict import DBCompressionType, Options, Rdict, WriteBatch

from freshrank.errors import FreshrankError

Changes = dict[bytes, bytes | None]  # None deletes the key


class StoreError(FreshrankError):
    """RocksDB could not read or write."""


class Store:
    """Reads see `uncommitted` first. Raw mode throughout: the default mode would unpickle."""

    def __init__(self, folder: Path) -> None:
        options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.optimize_for_point_lookup(16)  # a bloom filter, and megabytes of block cache
        options.set_write_buffer_size(16 << 20)
        options.set_compression_type(DBCompressionType.lz4())
        options.set_keep_log_file_num(2)
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        with self._reporting():
            self._db = Rdict(str(folder), options)
        self.uncommitted: Changes = {}

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        recent = self.uncommitted
        missing = sorted(key for key in keys if key not in recent)  # RocksDB is faster in key order
        with self._reporting():
            values = cast(list[bytes | None], self._db.get(list(missing)))
        stored = dict(zip(missing, values, strict=True))
        return [recent[key] if key in recent else stored[key] for key in keys]

    def get(self, key: bytes) -> bytes | None:
        return self.get_many([key])[0]

    def committed_items(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        for key, value in cast(Iterator[tuple[bytes, bytes]], self._db.items(from_key=prefix)):
            if not key.startswith(prefix):
                return
            yield key, value

    def commit(self, local: Mapping[bytes, bytes] | None = None) -> None:
        """Write everything uncommitted and the `local` keys, all or nothing."""
        batch = WriteBatch(raw_mode=True)
        changes = {**self.uncommitted, **(local or {})}
        for key in sorted(changes):
            if (value := changes[key]) is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        with self._reporting():
            self._db.write(batch)
        self.uncommitted = {}

    def close(self) -> None:
        with suppress(Exception):  # it flushes, but the write-ahead log already holds every commit
            self._db.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rocksdict raises nothing more specific
            raise StoreError(
                f"the store in {self._folder} failed: {error}. If the disk is full, make room; if "
                "the store is damaged, delete that folder, and a worker rebuilds it from Kafka."
            ) from error
