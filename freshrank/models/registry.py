"""Models by name. Torch is imported only for a model that needs it."""

from typing import TYPE_CHECKING, Protocol

from freshrank.config.models import DeepOptions, DeviceName, DfnOptions, ModelName, WideOptions
from freshrank.models.base import Model
from freshrank.models.engines.devices import resolve_device as resolve_device
from freshrank.models.linear.ftrl import Ftrl
from freshrank.schema.heads import Heads

if TYPE_CHECKING:
    import torch

    from freshrank.models.rankers.network import Network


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

    @property
    def heads(self) -> Heads: ...


def build_model(settings: ModelSettings, device: DeviceName) -> Model:
    if settings.model == "ftrl":
        return Ftrl(settings.wide, settings.heads, settings.dislike_weight)

    from freshrank.models.engines.eager import GpuEngine
    from freshrank.models.engines.graphed import GraphedEngine
    from freshrank.models.engines.tuned import TunedEngine
    from freshrank.models.joint import Joint

    network, deep = build_network(settings, resolve_device(device)), settings.deep
    on_gpu = TunedEngine if deep.tuned_cuda else GraphedEngine
    engine = GpuEngine(network, deep) if network.device.type == "cpu" else on_gpu(network, deep)
    return Joint(engine, settings.wide, deep, settings.heads, settings.dislike_weight)


def build_network(settings: ModelSettings, device: "torch.device") -> "Network":
    """Its first weights are the same on every device."""
    import torch

    from freshrank.models.rankers.dfn import Dfn
    from freshrank.models.rankers.wide_deep import WideDeep

    torch.set_num_threads(settings.threads)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.model == "dfn":
            return Dfn(settings.deep, settings.dfn, settings.history, device)
        return WideDeep(settings.deep, device)
