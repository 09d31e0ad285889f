"""The settings that a saved state keeps: all that say what was learned, and no secret."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from freshrank.config import GIVEN_WHOLE, Duration, Exact, Settings, load_settings, validated

# These belong to the machine, and so come from its own file and variables.
_OF_THE_MACHINE = {"device", "threads", "user_cache_mb"}
_OF_A_DEPLOYMENT = {"kafka", "security", "registry", "sources", "state", "checkpoints", "prefix"}
_OF_A_DEPLOYMENT |= {"role", "http_host", "http_port", "http_token", "http_advertise"}


def to_save(settings: Settings) -> dict[str, Any]:
    """As JSON holds them."""
    return {
        name: str(value) if isinstance(value, Duration) else to_jsonable_python(value)
        for name, value in settings
        if name not in _OF_THE_MACHINE | _OF_A_DEPLOYMENT
    }


def from_saved(saved: Mapping[str, Any]) -> Settings:
    local = load_settings()
    return _exactly({name: getattr(local, name) for name in _OF_THE_MACHINE} | dict(saved))


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A section keeps the keys that its change leaves out."""
    given = dict(settings)
    for name, change in changes.items():
        if isinstance(change, dict) and name in given and name not in GIVEN_WHOLE:
            section = given[name]
            change = (section if isinstance(section, dict) else vars(section)) | change
        given[name] = change
    return _exactly(given) if changes else settings


def _exactly(given: dict[str, Any]) -> Settings:
    return Settings.model_construct(**dict(validated(Exact, given)))
