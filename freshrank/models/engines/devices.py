"""Where torch runs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from freshrank.config.models import DeviceName
from freshrank.errors import FreshrankError

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)
_drawing = threading.RLock()  # all threads share the one generator


def resolve_device(name: DeviceName) -> "torch.device":
    import torch

    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name == "cuda":
            reason = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"  # type: ignore[no-untyped-call]
            raise FreshrankError(
                f"--device cuda was asked for, but torch {reason}; use auto or cpu"
            )
        return torch.device("cpu")
    if trouble := _try_gpu():
        if name == "cuda":
            raise FreshrankError(f"--device cuda was asked for, but {trouble}, or use auto or cpu")
        _say_once(f"Training on the CPU, since {trouble}.")
        return torch.device("cpu")
    return torch.device("cuda")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Torch uses so many threads meanwhile. The rest of the program keeps its own number."""
    import torch

    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Torch's draws on a CPU follow from the seed meanwhile, and then go on as they were."""
    import torch

    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@cache  # so that all parts of one process agree
def _try_gpu() -> str | None:
    """Why the GPU cannot be used. Torch counts one as available even if it has no code for it."""
    import torch

    try:
        ones = torch.ones(2, 2, device="cuda")
        (ones @ ones).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        built_for = " ".join(torch.cuda.get_arch_list())
        return (
            f"torch {torch.__version__}, built for {built_for}, cannot run on this GPU ({cause}); "
            "free the GPU if it is in use, or install a build of torch that supports it"
        )
    return None


@cache
def _say_once(message: str) -> None:
    _log.warning(message)
