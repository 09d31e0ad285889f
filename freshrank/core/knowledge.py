"""Everything that spans users. The trainer owns it; each worker holds a replica."""

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.models.options import DeviceName
from freshrank.models.registry import build_model
from freshrank.models.tables import Table, prefixed
from freshrank.state.items import Items


class Knowledge:
    def __init__(self, settings: Settings, device: DeviceName) -> None:
        self.model = build_model(settings, device)
        self.items = Items(settings)
        self.version = 0
        self.shape = _shape(settings)

    def tables(self) -> dict[str, Table]:
        return prefixed("model", self.model.tables()) | prefixed("items", self.items.tables())

    def served_tables(self) -> dict[str, Table]:
        return {name: table for name, table in self.tables().items() if table.served}

    def check_shape(self, stored: dict[str, str], source: str) -> None:
        for name, value in stored.items():
            if self.shape.get(name) != value:
                raise FreshrankError(
                    f"{source} was made with {name} = {value}, but this process has "
                    f"{self.shape.get(name)}. Set it back, or start afresh with another "
                    "--prefix and --state."
                )


def _shape(settings: Settings) -> dict[str, str]:
    """The settings that give stored tables their meaning. The others may change between runs."""
    shape: dict[str, object] = {
        "model": settings.model,
        "history": settings.history,
        "max_items": settings.max_items,
        "frequency_half_life": settings.frequency_half_life,
        "trending_half_life": settings.trending_half_life,
        "wide.rows": settings.wide.rows,
    }
    if settings.model != "ftrl":
        for name in ("layers", "embedding_rows", "embedding_size", "counter_rows"):
            shape[f"deep.{name}"] = getattr(settings.deep, name)
    return {name: str(value) for name, value in shape.items()}
