"""Converts format 1's checkpoints, model versions and trainer's reports."""

import ast
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshrank.schema.formats import Fields

Snapshot = dict[str, NDArray[Any]]  # as in `kernels.tables`, for which `status` would load Numba

_RATES = "alpha", "beta", "l1", "l2"
_RENAMED = {"open.notes": "open.logged", "recent.shown.notes": "recent.shown.logged"}
_SHARED = 1  # a user's usual say in the shared weights


def upgrade_manifest(manifest: Fields) -> Fields:
    return upgrade_chunk(manifest) | {"tally": _tally(manifest["tally"])}


def upgrade_chunk(chunk: Fields) -> Fields:
    return chunk | {"fingerprint": _fingerprint(chunk["shape"])}


def upgrade_report(report: Fields) -> Fields:
    """Format 1 refused any other settings, so all that a report names has its fingerprint."""
    fingerprint = _fingerprint(report["shape"])
    names = [
        name | {"fingerprint": fingerprint, "opened": [0] * len(name["cursors"])}
        for name in report["checkpoints"]
    ]
    return report | {
        "fingerprint": fingerprint,
        "served": fingerprint if report["tally"]["learned"]["impressions"] else {},
        "tally": _tally(report["tally"]),
        "checkpoints": names,
    }


def upgrade_rows(rows: Snapshot, header: Fields) -> Snapshot:
    """The tables of a checkpoint, a snapshot or a delta, given its manifest or its last chunk."""
    if "open.serial" in rows:
        rows = _says_and_weights(rows) | {_RENAMED.get(name, name): rows[name] for name in rows}
    # FTRL's sums now travel with the rates that they were made under.
    rates = [float(header["shape"][f"wide.{name}"]) for name in _RATES]
    return rows | {
        "model.wide_rates.rows": np.zeros(1, np.int32),
        "model.wide_rates.values": np.array(rates).view(np.uint8),
    }


def _fingerprint(shape: dict[str, str]) -> Fields:
    """Its values were written with `str`, and FTRL's rates were among them."""
    rates = {f"wide.{name}" for name in _RATES}
    values = {k: ast.literal_eval(v) for k, v in shape.items() if k != "model" and k not in rates}
    if "deep.layers" in values:
        values["deep.layers"] = list(values["deep.layers"])
    return values | {"model": shape["model"], "feedback": {}}


def _tally(tally: Fields) -> Fields:
    learned = tally["learned"]
    return {"click_rate": learned["clicks"] / max(learned["impressions"], 1)} | tally


def _says_and_weights(rows: Snapshot) -> Snapshot:
    """Format 1 has neither: each of its impressions counts once."""
    opened, recent = (len(rows[f"{name}.serial"]) // 8 for name in ("open", "recent.shown"))
    return {
        "open.say": np.full(opened, _SHARED, np.uint8),
        "recent.shown.say": np.full(recent, _SHARED, np.uint8),
        "recent.weights": np.ones(recent).view(np.uint8),
    }
