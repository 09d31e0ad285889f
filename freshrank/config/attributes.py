"""The `[attributes]` settings: which attributes hold text, and which hold vectors."""

from typing import Annotated

from pydantic import AfterValidator

from freshrank.schema.declared import MAX_VECTORS, AttributeType
from freshrank.schema.spelling import normal_name


def _checked(given: dict[str, AttributeType]) -> dict[str, AttributeType]:
    """As in messages and files, the case of a name means nothing."""
    types = {normal_name(name): kind for name, kind in given.items()}
    if any(types[normal_name(name)] != kind for name, kind in given.items()):
        raise ValueError("declares a name as both text and vector; case means nothing in names")
    for name in types:
        side, dot, own = name.partition(".")
        if dot and side in ("item", "user", "context"):
            raise ValueError(
                f"write {own!r} for {name!r}: a name holds for items, users and context"
            )
    if "" in types:
        raise ValueError("has an empty name")
    if (count := list(types.values()).count("vector")) > MAX_VECTORS:
        raise ValueError(f"declares {count} vectors, and the limit is {MAX_VECTORS}; join some")
    return dict(sorted(types.items()))


AttributeTypes = Annotated[dict[str, AttributeType], AfterValidator(_checked)]
