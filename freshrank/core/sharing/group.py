"""The trainers' connections: a torch.distributed store to meet at, and their groups."""

import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import msgspec
import numpy as np

from freshrank.config import is_loopback
from freshrank.core.sharing.invitation import Invitation
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, as_bytes
from freshrank.kernels.tables import Snapshot

if TYPE_CHECKING:
    import torch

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
        # Called again and again while this trainer waits, until it says that it has no work left.
        self.meanwhile: Callable[[], bool] | None = None
        self._store, self._host, self._timeout = store, host, timedelta(seconds=timeout_s)
        self._waiter = ThreadPoolExecutor(1)
        self._inner: Group | None = None
        self._nccl: Any = None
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
        self._gloo = self._nccl = self._store = self.meanwhile = None
        self._waiter.shutdown(wait=False)
        if self._inner:
            self._inner.close()

    def first(self, size: int, name: str) -> "Group | None":
        """A group of the first ranks, which replaces the last such. All must give it a new name."""
        if self._inner:
            self._inner.close()
        self._inner = None
        if self.rank < size:
            store = _distributed().PrefixStore(name, self._store)
            self._inner = Group(store, self.rank, size, self._host, self._timeout.total_seconds())
            self._inner.meanwhile = self.meanwhile
        return self._inner

    def swap(self, parcels: Sequence[Snapshot], *, slowly: bool = False) -> list[Snapshot]:
        """Give each rank its parcel, and return the one from each. All must call it."""
        encoded = [b"" if to == self.rank else _encode(one) for to, one in enumerate(parcels)]
        return self._all_to_all(encoded, parcels[self.rank], slowly)

    def share(self, parcel: Snapshot, *, slowly: bool = False) -> list[Snapshot]:
        """`swap` with one parcel for all."""
        own = _encode(parcel)
        encoded = [b"" if to == self.rank else own for to in range(self.size)]
        return self._all_to_all(encoded, parcel, slowly)

    def report(self, parcel: Snapshot, *, slowly: bool = False) -> list[Snapshot]:
        """`swap` with a parcel for the leader alone."""
        return self.swap([parcel, *[{}] * (self.size - 1)], slowly=slowly)

    def adding_on(self, device: "torch.device") -> "torch.device":
        """Where `adding_up` wants its tensors: on `device` if each trainer has a GPU to itself, as
        NCCL demands, and otherwise on the host. All must call it."""
        import torch

        has_card = device.type == "cuda" and _distributed().is_nccl_available()
        card = str(torch.cuda.get_device_properties(device).uuid) if has_card else ""
        parcels = self.share({"card": np.frombuffer(card.encode(), np.uint8)}, slowly=True)
        if len({one["card"].tobytes() for one in parcels} - {b""}) < self.size:
            return torch.device("cpu")
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # or a lost trainer would end this process
        if is_loopback(self._host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl = _distributed().ProcessGroupNCCL
        options, store = nccl.Options(), _distributed().PrefixStore("nccl", self._store)
        options._timeout = self._timeout
        with _heard():
            self._nccl = nccl(store, self.rank, self.size, options)
        return device

    @contextmanager
    def adding_up(self, tensor: "torch.Tensor") -> Iterator[None]:
        """While the block runs, replace it with the sum of all trainers'."""
        with self._used() as gloo:
            with _heard():
                work = (self._nccl or gloo).allreduce([tensor])
            yield
            with _heard():
                work.wait()

    def _all_to_all(self, encoded: list[bytes], own: Snapshot, slowly: bool) -> list[Snapshot]:
        timeout = self._timeout * (_PATIENCE if slowly else 1)
        with self._used() as gloo:
            if meanwhile := self.meanwhile:
                # On a thread, so that nobody waits for the piece of work that is under way.
                sending = self._waiter.submit(_sent, gloo, encoded, timeout)
                while not sending.done() and meanwhile():
                    pass
                parts = sending.result()
            else:
                parts = _sent(gloo, encoded, timeout)
        return [own if rank == self.rank else _decode(part) for rank, part in enumerate(parts)]

    @contextmanager
    def _used(self) -> Iterator[Any]:
        """A group that has failed once is never used again."""
        if self._gloo is None:
            raise TrainerLostError("the group has been closed")
        try:
            yield self._gloo
        except BaseException:
            self.close()
            raise


def _sent(gloo: Any, encoded: list[bytes], timeout: timedelta) -> list[Array]:
    """The bytes that come from each rank in return."""
    import torch

    going = np.array(list(map(len, encoded)), np.int64)
    coming, sent = np.zeros_like(going), np.frombuffer(bytearray().join(encoded), np.uint8)
    with _heard():
        gloo.alltoall_base(*map(torch.from_numpy, (coming, going)), [], [], timeout).wait()
        received = np.empty(coming.sum(), np.uint8)
        tensors = map(torch.from_numpy, (received, sent))
        gloo.alltoall_base(*tensors, coming.tolist(), going.tolist(), timeout).wait()
    return np.split(received, np.cumsum(coming[:-1]))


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
