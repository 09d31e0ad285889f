"""A replay's one partition, dealt out to a deployment's several."""

from collections.abc import Callable, Generator, Mapping
from itertools import islice

import numpy as np

from freshrank.core.joining.partition import Progress, stored_progress
from freshrank.kernels.columns import Array, Ragged
from freshrank.migration.users import upgrade_store
from freshrank.schema.examples import SERIAL_BITS
from freshrank.state.store import Store
from freshrank.state.users import record, uniformity
from freshrank.state.users.cache import USER_PREFIX

USERS_AT_ONCE = 2000


class Split:
    """Divides one store's users, and its progress, among several partitions.

    `home` gives a user's partition. `profiles` has, by store key, the attribute tokens of the
    users whom the deployment already knows; they are newer than the replay's.
    """

    def __init__(
        self,
        store: Store,
        last_row_ms: int,
        partitions: int,
        home: Callable[[str], int],
        profiles: Mapping[bytes, bytes],
    ) -> None:
        upgrade_store(store)
        self._store, self._last_row_ms, self._home = store, last_row_ms, home
        self._profiles = dict(profiles)
        self._whole = stored_progress(store)
        self._users = np.zeros(partitions, np.int64)
        self._uniform = np.zeros(partitions, np.int64)
        # Each partition's histogram has its own users alone, at the weights they have faded to.
        self._histograms = np.zeros(partitions, uniformity.HISTOGRAM)
        whole = np.frombuffer(self._whole.variances, uniformity.HISTOGRAM)
        self._histograms["clicks"] = whole["clicks"]

    def users(self) -> Generator[list[tuple[bytes, bytes, int]], None, None]:
        """Batches of keys, records and partitions."""
        stored = self._store.committed_items(USER_PREFIX)
        while batch := list(islice(stored, USERS_AT_ONCE)):
            keys = [key for key, _ in batch]
            homes = [self._home_of(key) for key in keys]
            records = Ragged.from_words([self._with_profile(*pair) for pair in batch])
            heads = record.heads_of(records)
            # The input topics may still hold what the log was exported from. This makes the join
            # skip those events, if they have ids, as it does any that may be a resend.
            covered = np.minimum(heads["as_of"], self._last_row_ms - 1)
            heads["forgotten"] = np.maximum(heads["forgotten"], covered)
            record.write_heads(records, heads)
            self._count(np.array(homes), heads)
            yield list(zip(keys, records.to_words(), homes, strict=True))

    def progress(self) -> list[Progress]:
        """Of each partition, once `users` has been read to its end."""
        users, whole = self._users.copy(), self._whole
        for key in self._profiles:  # those whom the replay never met
            users[self._home_of(key)] += 1
        return [
            Progress(
                # Journals and the trainer keep the replay's serials, which are partition 0's.
                next_serial=number << SERIAL_BITS if number else whole.next_serial,
                clock=whole.clock,
                users=int(users[number]),
                uniform_users=int(self._uniform[number]),
                skipped={} if number else whole.skipped,
                joined=0 if number else whole.joined,
                unjoined={} if number else whole.unjoined,
                variances=self._histograms[number].tobytes(),
            )
            for number in range(len(users))
        ]

    def _home_of(self, key: bytes) -> int:
        return self._home(key.removeprefix(USER_PREFIX).decode())

    def _with_profile(self, key: bytes, stored: bytes) -> bytes:
        tokens = self._profiles.pop(key, None)
        if tokens is None:
            return stored
        kept = bytearray(stored[: len(stored) - len(profile_of(stored))])
        np.frombuffer(kept, record.HEAD, 1)["sizes"][0, record.ATTRIBUTES] = len(tokens) // 8
        return bytes(kept) + tokens

    def _count(self, homes: Array, heads: Array) -> None:
        np.add.at(self._users, homes, 1)
        np.add.at(self._uniform, homes, heads["classes"] & 1)
        counted = heads["cut_bin"] >= 0
        epochs = self._histograms["clicks"][0] // uniformity.EPOCH_CLICKS - heads["cut_epoch"]
        bins = homes[counted], heads["cut_bin"][counted]
        np.add.at(self._histograms["weights"], bins, uniformity.DECAY ** epochs[counted])


def profile_of(stored: bytes) -> bytes:
    """A record's attribute tokens, which are its last section."""
    size = np.frombuffer(stored, record.HEAD, 1)["sizes"][0, record.ATTRIBUTES]
    return stored[len(stored) - 8 * int(size) :]
