"""Everything that spans users. The trainer owns it; each worker holds a replica."""

from typing import TYPE_CHECKING

import numpy as np

from freshrank.config import Settings
from freshrank.config.models import DeviceName
from freshrank.config.unirec import SHAPE_OPTIONS
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import from_bytes
from freshrank.kernels.tables import Snapshot, Table, load, prefixed
from freshrank.models.registry import build_model, resolve_device
from freshrank.state.items.stats import Items

if TYPE_CHECKING:
    from freshrank.models.unirec.model import UniRec


class ModelBundle:
    def __init__(self, settings: Settings, device: DeviceName) -> None:
        self.model = build_model(settings, device)
        self.items = Items(settings)
        self.unirec = _build_unirec(settings, self.items, device)
        self.version = 0
        self.shape = shape_of(settings)

    def tables(self) -> dict[str, Table]:
        return {
            **prefixed("model", self.model.tables()),
            **prefixed("items", self.items.tables()),
            **prefixed("unirec", self.unirec.tables() if self.unirec else {}),
        }

    def served_tables(self) -> dict[str, Table]:
        return {name: table for name, table in self.tables().items() if table.served}

    def weights(self) -> dict[str, Table]:
        """What gradients have shaped, as against what has only been counted."""
        return {name: table for name, table in self.tables().items() if table.trained}

    def load_weights(self, snapshot: Snapshot) -> None:
        load(self.weights(), snapshot, whole=True)
        if self.unirec:  # its vectors are by slot, and some slots have since gone to other items
            then = snapshot["items.items.rows"].astype(np.int64)
            values = from_bytes(
                snapshot["items.items.values"], self.tables()["items.items"].read(then[:0])
            )
            self.unirec.vectors.reset(then[values["key"] != self.items.keys(then)])

    def dropped_updates(self) -> int:
        """How many were left out because they were not finite."""
        counters = [table for name, table in self.tables().items() if name.endswith("dropped")]
        return sum(int(table.read(np.arange(1))[0]) for table in counters)

    def count_items(self) -> tuple[int, int]:
        """All of them, and the frequent ones."""
        return self.items.count()

    def check_shape(self, stored: dict[str, str], source: str) -> None:
        check_shape(self.shape, stored, source)


def check_shape(own: dict[str, str], stored: dict[str, str], source: str) -> None:
    for name, value in stored.items():
        if own.get(name) != value:
            raise FreshrankError(
                f"{source} was made with {name} = {value}, but this process has {own.get(name)}. "
                "Set it back, or start afresh with another --prefix and --state."
            )


def _build_unirec(settings: Settings, items: Items, device: DeviceName) -> "UniRec | None":
    if not settings.learned_retrieval:
        return None

    import torch

    from freshrank.models.unirec.model import UniRec

    torch.set_num_threads(settings.threads)
    return UniRec(settings.unirec, items, settings.history, settings.seed, resolve_device(device))


def shape_of(settings: Settings) -> dict[str, str]:
    """The settings that give stored tables their meaning. The others may change between runs."""
    shape: dict[str, object] = {
        "model": settings.model,
        "history": settings.history,
        "max_items": settings.max_items,
        "frequency_half_life": settings.frequency_half_life,
        "trending_half_life": settings.trending_half_life,
        "learned_retrieval": settings.learned_retrieval,
    }
    # FTRL stores sums, and every reader derives the weights from them with these.
    for name in ("rows", "alpha", "beta", "l1", "l2", "crossed_clicks"):
        shape[f"wide.{name}"] = getattr(settings.wide, name)
    if settings.learned_retrieval:
        shape |= {f"unirec.{name}": getattr(settings.unirec, name) for name in SHAPE_OPTIONS}
    if settings.model != "ftrl":
        for name in ("layers", "embedding_rows", "embedding_size", "counter_rows"):
            shape[f"deep.{name}"] = getattr(settings.deep, name)
    if settings.model == "dfn":
        shape |= {f"dfn.{name}": value for name, value in vars(settings.dfn).items()}
    return {name: str(value) for name, value in shape.items()}
