"""Named sets of defaults. Whatever is set explicitly still wins."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

from freshrank.config.models import DFN_PAPER, ModelName
from freshrank.config.unirec import PAPER_HISTORY, PAPER_OPTIONS

Preset = Literal["cpu", "paper"]
DEFAULT_MODEL: ModelName = "dfn"


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("preset") != "paper":
        return dict(given)
    defaults: dict[str, Any] = {**DFN_PAPER, "unirec": asdict(PAPER_OPTIONS)}
    if given.get("model", DEFAULT_MODEL) != "dfn":
        defaults["history"] = PAPER_HISTORY  # the papers differ, and the models share one length
    merged = defaults | dict(given)
    for name, section in defaults.items():
        if isinstance(section, dict) and isinstance(merged[name], dict):
            merged[name] = section | merged[name]
    return merged
