"""Keys and values in RocksDB, with writes held back until they are committed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import cast

from rocksdict import (
    BottommostLevelCompaction,
    CompactOptions,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
)

from freshrank.errors import FreshrankError

Changes = dict[bytes, bytes | None]  # None deletes the key
FORMAT_KEY = b"format"  # of the values in this folder; never in the changelog

# A busy user is in most large commits, and RocksDB need only be given the last of them. Small ones
# are written at once: added up, they would stall the lists.
MIN_HELD_CHANGES, MAX_HELD_COMMITS, MAX_HELD_BYTES = 1000, 32, 8 << 20


class StoreError(FreshrankError):
    """RocksDB could not read or write."""


class Store:
    """A map of bytes in one RocksDB folder, whose changes wait in `uncommitted` until `commit`.

    Reads see `uncommitted` first. Large commits reach the disk several at a time, so a crash may
    leave it as of an earlier one.
    """

    def __init__(self, folder: Path) -> None:
        options = Options(raw_mode=True)  # the default mode would unpickle
        options.create_if_missing(True)
        options.optimize_for_point_lookup(8)  # a bloom filter, and megabytes of block cache
        options.set_write_buffer_size(8 << 20)
        # The two upper levels are small and soon rewritten, so compressing them saves little.
        plain, lz4 = DBCompressionType.none(), DBCompressionType.lz4()
        options.set_compression_per_level([plain, plain, lz4])
        # The info log and the manifest name the keys at which files end, even once they are erased.
        options.set_keep_log_file_num(2)
        options.set_log_file_time_to_roll(3600)
        options.set_max_manifest_file_size(1)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        with self._reporting():
            self._db = Rdict(str(folder), options)
        self.uncommitted: Changes = {}
        self._held: Changes = {}
        self._held_commits = self._held_bytes = 0
        self._is_interrupted = False

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        recent = self.uncommitted
        stored = self.committed([key for key in keys if key not in recent])
        return [recent.get(key, stored.get(key)) for key in keys]

    def committed(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those of the keys that had a value after the last commit, with that value."""
        held = self._held
        missing = sorted(key for key in keys if key not in held)  # RocksDB is faster in key order
        with self._reporting():
            values = cast(list[bytes | None], self._db.get(list(missing)))
        found = chain(zip(missing, values, strict=True), ((k, held[k]) for k in keys if k in held))
        return {key: value for key, value in found if value is not None}

    def get(self, key: bytes) -> bytes | None:
        return self.get_many([key])[0]

    def committed_items(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        self.flush()
        return self._written_items(prefix, prefix)

    def page(self, prefix: bytes, start: bytes, count: int) -> list[tuple[bytes, bytes]]:
        """So many items from the key `start` on, as of the last `flush`."""
        return list(islice(self._written_items(prefix, start), count))

    def commit(self, local: Mapping[bytes, bytes | None] | None = None) -> None:
        """Keep everything uncommitted and the `local` keys, all or nothing."""
        changes, self.uncommitted = self.uncommitted, {}
        erases = None in changes.values()  # an erased user must not linger on the disk
        changes.update(local or {})
        self._held_bytes += _size(changes.values()) - _size(map(self._held.get, changes))
        self._held.update(changes)
        self._held_commits += 1
        is_full = self._held_commits >= MAX_HELD_COMMITS or self._held_bytes >= MAX_HELD_BYTES
        if is_full or erases or len(changes) < MIN_HELD_CHANGES:
            self.flush()

    def write(self, changes: Mapping[bytes, bytes | None]) -> None:
        """Put these on the disk now, all or nothing, and leave `uncommitted` as it is."""
        self._held.update(changes)
        self.flush()

    def flush(self) -> None:
        """Write every commit so far, in one batch."""
        if self._held:
            batch = WriteBatch(raw_mode=True)
            for key in sorted(self._held):
                if (value := self._held[key]) is None:
                    batch.delete(key)
                else:
                    batch.put(key, value)
            with self._reporting():
                self._db.write(batch)
        self._held, self._held_commits, self._held_bytes = {}, 0, 0

    def rewrite_files(self, local: Mapping[bytes, bytes]) -> None:
        """Leave no byte of what was deleted or replaced before the last `flush`, and then write
        the `local` keys. This takes long, and may run on a thread beside all but `close`."""
        options = CompactOptions()
        options.set_exclusive_manual_compaction(False)
        options.set_bottommost_level_compaction(BottommostLevelCompaction.force_optimized())
        with self._reporting():
            self._db.flush()  # which drops the write-ahead log
            self._db.compact_range(None, None, options)
            # Any further flush begins a manifest that has not heard of the old files.
            self._db.delete(b"")
            self._db.flush()
            if not self._is_interrupted:
                for key, value in local.items():
                    self._db.put(key, value)

    def interrupt(self) -> None:
        """Cut `rewrite_files` short. Only `close` may follow."""
        self._is_interrupted = True
        with suppress(StoreError):
            self.flush()
        self._db.cancel_all_background(False)

    def close(self) -> None:
        """A failure here is as good as a crash. Who must know of it calls `flush` first."""
        with suppress(StoreError):
            self.flush()
        with suppress(Exception):
            self._db.close()

    def _written_items(self, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        for key, value in cast(Iterator[tuple[bytes, bytes]], self._db.items(from_key=start)):
            if not key.startswith(prefix):
                return
            yield key, value

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rocksdict raises nothing more specific
            raise StoreError(
                f"the store in {self.folder} failed: {error}. If the disk is full, make room; if "
                "the store is damaged, delete that folder, and a worker rebuilds it from Kafka."
            ) from error


def _size(values: Iterable[bytes | None]) -> int:
    return sum(map(len, filter(None, values)))
