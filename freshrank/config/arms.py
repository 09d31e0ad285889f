"""The `[arms.NAME]` settings: other models, objectives or rules, each for some of the users."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator

from freshrank.config.models import model_name
from freshrank.schema.assignment import BUCKETS, CONTROL_ARM

MAX_ARMS = 8
_OF_THE_SPLIT = {"share", "external", "warm_up"}


class Arm(BaseModel):
    """One arm. What it leaves out is as at the top level, key by key within a section."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of users that it serves. With 0 it is a shadow, which only learns."""
    external: bool = False
    """Whether your present system serves its users, so that they are only measured."""
    warm_up: Annotated[int, Field(ge=0)] = 20_000
    """The labels that its ranker must learn before it takes users from a trained one."""

    model: Annotated[str, BeforeValidator(model_name)] | None = None
    wide: dict[str, Any] | None = None
    deep: dict[str, Any] | None = None
    dfn: dict[str, Any] | None = None
    seed: int | None = None

    objective: dict[str, FiniteFloat] | None = None
    dislike_weight: float | None = None
    lists: dict[str, Any] | None = None
    surfaces: dict[str, dict[str, Any]] | None = None
    candidates: int | None = None
    explore_share: float | None = None
    optimism: float | None = None

    @property
    def changes(self) -> dict[str, Any]:
        """The settings in which it differs."""
        return self.model_dump(exclude=_OF_THE_SPLIT, exclude_none=True)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.external and self.changes:
            raise ValueError(f"is external, so freshrank has no use for its {min(self.changes)}")
        if any("publish" in surface for surface in (self.surfaces or {}).values()):
            raise ValueError("cannot change a surface's publish, since all arms share the topics")
        if abs(self.share * BUCKETS - round(self.share * BUCKETS)) > 1e-6:
            raise ValueError(f"share must be a multiple of {1 / BUCKETS}")
        return self


def check_arms(arms: Mapping[str, Arm]) -> None:
    if len(arms) > MAX_ARMS:
        raise ValueError(f"there are {len(arms)} arms, and the limit is {MAX_ARMS}")
    for name in arms:
        if name == CONTROL_ARM:
            raise ValueError(f"arms.{name} is the top level's name; give the arm another")
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
            raise ValueError(
                f"{name!r} cannot name an arm; use up to 40 small letters, digits, - and _"
            )
    if (total := sum(round(arm.share * BUCKETS) for arm in arms.values())) > BUCKETS:
        raise ValueError(f"the arms' shares add up to {total / BUCKETS:g}; keep to 1")
