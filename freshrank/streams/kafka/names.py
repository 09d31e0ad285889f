"""The names of one deployment's topics, groups and transactional ids."""

from dataclasses import dataclass, replace
from typing import Self

KEYED_INPUTS = "impressions", "clicks", "dislikes", "actions", "users"


@dataclass(frozen=True)
class Topics:
    """Topic names. `prefix` includes its separator."""

    prefix: str
    impressions: str
    clicks: str
    dislikes: str
    actions: str
    items: str
    users: str
    scores: str
    default_scores: str
    item_stats: str
    dead_letters: str
    examples: str
    models: str
    changelog: str
    control: str

    @classmethod
    def under(cls, prefix: str) -> Self:
        """The names under a prefix, which gains a "-" unless it ends in a separator."""
        if prefix and not prefix.endswith(("-", ".", "_")):
            prefix += "-"
        return cls(
            prefix=prefix,
            impressions=f"{prefix}impressions",
            clicks=f"{prefix}clicks",
            dislikes=f"{prefix}dislikes",
            actions=f"{prefix}actions",
            items=f"{prefix}items",
            users=f"{prefix}users",
            scores=f"{prefix}scores",
            default_scores=f"{prefix}default-scores",
            item_stats=f"{prefix}item-stats",
            dead_letters=f"{prefix}dead-letters",
            examples=f"{prefix}examples",
            models=f"{prefix}models",
            changelog=f"{prefix}user-changelog",
            control=f"{prefix}control",
        )

    def name(self, base: str) -> str:
        """Any other name in this deployment, such as a group id or a transactional id."""
        return self.prefix + base

    def scores_of(self, surface: str) -> str:
        """The topic of a surface's lists."""
        return self.scores if surface == "default" else f"{self.scores}-{surface}"

    def worker_id(self, number: int) -> str:
        """The transactional id of a partition's owner."""
        return self.name(f"worker-{number}")

    @property
    def trainer_id(self) -> str:
        return self.name("trainer")

    @property
    def workers(self) -> str:
        """The workers' consumer group."""
        return self.name("freshrank-workers")

    @property
    def trainers(self) -> str:
        """The trainers' consumer group."""
        return self.name("freshrank-trainers")

    @property
    def keyed_inputs(self) -> tuple[str, ...]:
        """The inputs in which one partition number must mean one set of users."""
        return tuple(getattr(self, role) for role in KEYED_INPUTS)

    def rekeyed(self) -> Self:
        """With the topics of their copies in place of the keyed inputs."""
        return replace(self, **{role: self.name(f"rekeyed-{role}") for role in KEYED_INPUTS})
