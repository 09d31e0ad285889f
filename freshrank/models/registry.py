"""Models by name. Torch is imported only for a model that needs it."""

from typing import TYPE_CHECKING, Protocol

from freshrank.errors import FreshrankError
from freshrank.models.base import Model
from freshrank.models.ftrl import Ftrl
from freshrank.models.options import DeepOptions, DeviceName, DfnOptions, ModelName, WideOptions

if TYPE_CHECKING:
    import torch


class ModelSettings(Protocol):
    """The part of the settings that describes a model."""

    model: ModelName
    threads: int
    seed: int
    history: int
    dislike_weight: float
    wide: WideOptions
    deep: DeepOptions
    dfn: DfnOptions


def build_model(settings: ModelSettings, device: DeviceName) -> Model:
    if settings.model == "ftrl":
        return Ftrl(settings.wide, settings.dislike_weight)

    import torch

    from freshrank.models.cpu.engine import CpuEngine
    from freshrank.models.dfn import Dfn
    from freshrank.models.gpu.engine import GpuEngine
    from freshrank.models.joint import Joint
    from freshrank.models.wide_deep import WideDeep

    torch.set_num_threads(settings.threads)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = (
            Dfn(settings.deep, settings.dfn, settings.history, resolve_device(device))
            if settings.model == "dfn"
            else WideDeep(settings.deep, resolve_device(device))
        )
    kind = CpuEngine if network.device.type == "cpu" else GpuEngine
    engine = kind(network, settings.deep.learning_rate)
    return Joint(engine, settings.wide, settings.deep, settings.dislike_weight)


def resolve_device(name: DeviceName) -> "torch.device":
    import torch

    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise FreshrankError("--device cuda was asked for, but torch finds no GPU; use auto or cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
