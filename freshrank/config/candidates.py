"""The `[candidate_sources.NAME]` settings: a team's own sources of candidates."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

MAX_SOURCES = 8
FEW_CANDIDATES, MANY_CANDIDATES = 32, 100  # where `candidates` is not set


def _import_path(source: object) -> object:
    if isinstance(source, type):
        source = f"{source.__module__}:{source.__qualname__}"
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", str(source)):
        raise ValueError("must name a class at the top of a module, as in my_package.sources:Mine")
    return source


class SourceOptions(BaseModel):
    """One `freshrank.CandidateSource`, and how many of a list's candidates it may choose."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    source: Annotated[str, BeforeValidator(_import_path)]
    """The class, as `module:Class`."""
    share: Annotated[float, Field(gt=0, le=1)]
    """The share of `candidates` that is held for its first items."""
    options: dict[str, JsonValue] = {}
    """The keyword arguments that the class is called with."""


def check_sources(sources: Mapping[str, SourceOptions], candidates: int) -> None:
    if len(sources) > MAX_SOURCES:
        raise ValueError(f"candidate_sources has {len(sources)}, and the limit is {MAX_SOURCES}")
    if (total := round(sum(one.share for one in sources.values()), 9)) > 1:
        raise ValueError(f"the shares of candidate_sources add up to {total}; keep that within 1")
    for name, one in sources.items():
        if not held_for(one.share, candidates):
            raise ValueError(
                f"candidate_sources.{name}.share ({one.share}) is less than one of the "
                f"{candidates} candidates; raise it, or raise candidates"
            )


def held_for(share: float, candidates: int) -> int:
    """Rounded down, so that shares which add up to 1 always fit."""
    return int(round(share * candidates, 9))
