"""Builds a model from its settings. Torch is imported only for a model that needs it."""

from typing import TYPE_CHECKING, Protocol, get_args

from freshrank.config.models import DeepOptions, DeviceName, DfnOptions, ModelName, WideOptions
from freshrank.models.engines.devices import resolve_device as resolve_device
from freshrank.models.engines.devices import torch_threads
from freshrank.models.protocol import Model
from freshrank.models.wide_only import Ftrl
from freshrank.schema.declared import Declared
from freshrank.schema.heads import Heads

if TYPE_CHECKING:
    import torch

    from freshrank.models.engines.engine import Engine
    from freshrank.models.rankers.building import Built


class ModelSettings(Protocol):
    """The part of the settings that describes a model."""

    model: str
    threads: int
    seed: int
    history: int
    dislike_weight: float
    wide: WideOptions
    deep: DeepOptions
    dfn: DfnOptions

    @property
    def heads(self) -> Heads: ...

    @property
    def declared(self) -> Declared: ...


def build_model(settings: ModelSettings, device: DeviceName) -> Model:
    if settings.model == "ftrl":
        return Ftrl(settings.wide, settings.heads, settings.dislike_weight, settings.declared)

    from freshrank.models.joint import Joint

    engine = build_engine(settings, resolve_device(device))
    return Joint(
        engine,
        settings.wide,
        settings.deep,
        settings.heads,
        settings.dislike_weight,
        settings.declared,
    )


def build_engine(
    settings: ModelSettings, device: "torch.device", kind: "type[Engine] | None" = None
) -> "Engine":
    """Its ranker's first weights are the same on every device."""
    from freshrank.models.engines.engine import Engine
    from freshrank.models.engines.graphed import GraphedEngine

    kind = kind or (Engine if device.type == "cpu" else GraphedEngine)
    built = _build_ranker(settings)
    return kind(built, settings.heads, settings.deep, device, settings.threads, settings.seed)


def ranker_layout(settings: ModelSettings) -> dict[str, list[int]]:
    """The names and shapes that stored weights must have to fit a ranker of the user's own.

    It is empty for a built-in model, which its settings describe.
    """
    return {} if settings.model in get_args(ModelName) else _build_ranker(settings).layout


def _build_ranker(settings: ModelSettings) -> "Built":
    from freshrank.models.rankers.building import build_ranker
    from freshrank.models.rankers.inputs import Spec

    spec = Spec(
        names=tuple(head.name for head in settings.heads),
        embedding_size=settings.deep.embedding_size,
        history=settings.history,
        layers=settings.deep.layers,
        dislike_weight=settings.dislike_weight,
        dfn=settings.dfn,
    )
    with torch_threads(settings.threads):
        return build_ranker(settings.model, spec, settings.seed)
