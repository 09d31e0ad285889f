"""The trainers' connections: a torch.distributed store to meet at, and a Gloo group."""

import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np

from freshrank.core.sharing.invitation import Invitation
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, as_bytes
from freshrank.kernels.tables import Snapshot

LEADER = 0  # its rank
_PATIENCE = 10  # times the timeout, for a whole model to be sent and loaded
_CONNECT_S = 2
_DECODER = msgspec.msgpack.Decoder(dict[str, bytearray])


class TrainerLostError(FreshrankError):
    """Another trainer has stopped, or does not answer. What this one holds is then half learned."""


class Group:
    """Trainers that swap parcels, which are named arrays of bytes. Nothing is pickled."""

    def __init__(self, store: Any, rank: int, size: int, host: str, timeout_s: float) -> None:
        """It returns once all have come. Gloo listens on `host` alone."""
        self.rank, self.size = rank, size
        self._timeout = timedelta(seconds=timeout_s)
        gloo = _distributed().ProcessGroupGloo
        options = gloo._Options()  # the only way to choose an address
        options._timeout, options._threads = self._timeout, 1
        try:
            options._devices = [gloo.create_device(hostname=host)]
        except RuntimeError as error:
            raise _cannot_listen(host) from error
        with _heard():
            self._gloo = gloo(store, rank, size, options)

    def close(self) -> None:
        """The others find it out at once."""
        self._gloo = None

    def swap(self, parcels: Sequence[Snapshot], *, slowly: bool = False) -> list[Snapshot]:
        """Give each rank its parcel, and return the one from each. All must call it."""
        encoded = [b"" if to == self.rank else _encode(one) for to, one in enumerate(parcels)]
        return self._all_to_all(encoded, parcels[self.rank], slowly)

    def share(self, parcel: Snapshot, *, slowly: bool = False) -> list[Snapshot]:
        """`swap` with one parcel for all."""
        own = _encode(parcel)
        encoded = [b"" if to == self.rank else own for to in range(self.size)]
        return self._all_to_all(encoded, parcel, slowly)

    def _all_to_all(self, encoded: list[bytes], own: Snapshot, slowly: bool) -> list[Snapshot]:
        import torch

        gloo, self._gloo = self._gloo, None  # a group that has failed once is never used again
        if gloo is None:
            raise TrainerLostError("the group has been closed")
        timeout = self._timeout * (_PATIENCE if slowly else 1)
        going, coming = torch.tensor(list(map(len, encoded))), torch.zeros(self.size).long()
        with _heard():
            gloo.alltoall_base(coming, going, [], [], timeout).wait()
            sent = np.frombuffer(bytearray().join(encoded), np.uint8)
            received, sizes = np.empty(int(coming.sum()), np.uint8), coming.tolist()
            tensors = torch.from_numpy(received), torch.from_numpy(sent)
            gloo.alltoall_base(*tensors, sizes, going.tolist(), timeout).wait()
        self._gloo = gloo
        parts = enumerate(np.split(received, np.cumsum(sizes[:-1])))
        return [own if rank == self.rank else _decode(part) for rank, part in parts]


class Meeting:
    """The store at which a leader waits for the others. It serves one group."""

    def __init__(self, terms: str, host: str, size: int, timeout_s: float) -> None:
        try:  # left to itself, the store would listen on every interface
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise _cannot_listen(host) from error
        self.invitation = Invitation(host, listener.getsockname()[1], uuid4().hex, size, terms)
        self._timeout_s = timeout_s
        self._store = _store(host, self.invitation.port, timeout_s, listener.detach())
        with _heard():
            self._store.set(self.invitation.name, "")

    @property
    def is_full(self) -> bool:
        with _heard():
            return bool(self._store.add("ranks", 0) >= self.invitation.size - 1)

    def begin(self) -> Group:
        host, size = self.invitation.host, self.invitation.size
        with _heard():
            self._store.set("begun", "")
        return Group(self._store, LEADER, size, host, self._timeout_s)


class Ticket:
    """A follower's place at a meeting. One that comes when it is full is never called."""

    def __init__(self, invitation: Invitation, timeout_s: float) -> None:
        self.invitation, self._timeout_s = invitation, timeout_s
        host, port = invitation.host, invitation.port
        try:  # the store would try again and again, and log each failure
            socket.create_connection((host, port), _CONNECT_S).close()
        except OSError as error:
            raise TrainerLostError(f"{host}, port {port}: {error.strerror or error}") from error
        store = _store(host, port, timeout_s)
        with _heard():
            self._rank = store.add("ranks", 1) if store.check([invitation.name]) else None
        self._store = store if self._rank and self._rank < invitation.size else None

    @property
    def is_called(self) -> bool:
        with _heard():
            return bool(self._store and self._store.check(["begun"]))

    def join(self, host: str) -> Group:
        assert self._rank
        return Group(self._store, self._rank, self.invitation.size, host, self._timeout_s)


def _store(host: str, port: int, timeout_s: float, listener: int | None = None) -> Any:
    with _heard():
        return _distributed().TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            master_listen_fd=listener,
        )


def _cannot_listen(host: str) -> FreshrankError:
    return FreshrankError(f"cannot listen on {host}; trainer_host must be this machine's own")


def _distributed() -> Any:
    from torch import distributed

    return distributed


@contextmanager
def _heard() -> Iterator[None]:
    """Torch has no one type for a broken connection."""
    try:
        yield
    except RuntimeError as error:
        # Its first sentence, without the place in Gloo's source.
        reason = re.sub(r"^\[\S+\] |(\. |\n).*", "", str(error).strip(), flags=re.DOTALL)
        raise TrainerLostError(reason) from error


def _encode(parcel: Snapshot) -> bytes:
    named = {name: as_bytes(array).data for name, array in parcel.items()}
    return msgspec.msgpack.encode(named) if named else b""


def _decode(raw: Array) -> Snapshot:
    named = _DECODER.decode(raw.data) if len(raw) else {}
    return {name: np.frombuffer(column, np.uint8) for name, column in named.items()}
