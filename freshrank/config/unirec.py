"""UniRec's hyperparameters. `docs/retrieval.md` explains each one."""

from dataclasses import dataclass

from freshrank.config.models import Options


@dataclass(frozen=True)
class UniRecOptions(Options):
    """The settings of the UniRec retrieval model, under `[unirec]`."""

    may_be_zero = (
        "dropout",
        "popular_share",
        "attribute_rate",
        "leaning_rate",
        "coclick_weight",
        "weight_floor",
        "transfer_after",
        "exact_up_to",
        "walk_steps",
    )

    size: int = 64
    time_size: int = 16
    heads: int = 2
    blocks: int = 1
    dropout: float = 0.0

    minibatch: int = 128
    negatives: int = 512
    popular_share: float = 0.7
    learning_rate: float = 0.0005
    embedding_rate: float = 0.15
    attribute_rate: float = 0.05
    leaning_rate: float = 0.2

    sequence_enhancement: bool = True
    item_enhancement: bool = True
    map_reads_item: bool = False
    interval_view: bool = True
    calendar_view: bool = True
    train_both_views: bool = False
    mixture_attention: bool = True
    curriculum: bool = True

    min_kept: int = 3  # M
    neighbours: int = 3  # K
    neighbour_pool: int = 10
    theta: float = 3.0
    gamma: float = 3.0
    sequence_weight: float = 0.2
    frequent_weight: float = 3.0
    transfer_weight: float = 30.0
    curriculum_clicks: int = 1_000_000
    transfer_after: float = 0.02
    weight_floor: float = 0.1

    coclick_weight: float = 0.05
    exact_up_to: int = 16_384
    scanned: int = 2048
    walk_steps: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dropout", "transfer_after"):
            if getattr(self, name) >= 1:
                raise ValueError(f"{name} must be below 1, not {getattr(self, name)}")
        if self.popular_share >= 1:
            raise ValueError("popular_share must be below 1, or no new item is ever retrieved")
        if self.weight_floor > 1:
            raise ValueError(f"weight_floor must be at most 1, not {self.weight_floor}")
        if self.size % self.heads or self.time_size % self.heads:
            raise ValueError(f"size and time_size must be multiples of heads ({self.heads})")
        if self.neighbour_pool < self.neighbours:
            raise ValueError(f"neighbour_pool must be at least neighbours ({self.neighbours})")


# The paper's sizes. Its sequence length is the top-level setting `history`.
PAPER_HISTORY = 50
PAPER_OPTIONS = UniRecOptions(
    size=64, time_size=64, heads=2, blocks=2, dropout=0.3, minibatch=512, train_both_views=True
)
# The options that give the stored tables their layout and meaning.
SHAPE_OPTIONS = (
    *("size", "time_size", "heads", "blocks"),
    *("interval_view", "calendar_view", "mixture_attention", "map_reads_item"),
)
