"""Converts what format 1's checkpoints, model versions and trainer's reports say of themselves.

Their tables are for `weights`, which loads Numba. `status` needs only this module.
"""

import ast

from freshrank.schema.formats import Fields

RATES = "alpha", "beta", "l1", "l2"


def upgrade_manifest(manifest: Fields) -> Fields:
    return upgrade_chunk(manifest) | {"tally": _tally(manifest["tally"])}


def upgrade_chunk(chunk: Fields) -> Fields:
    return chunk | {"fingerprint": fingerprint_of_shape(chunk["shape"])}


def upgrade_report(report: Fields) -> Fields:
    """Format 1 refused any other settings, so all that a report names has its fingerprint."""
    fingerprint = fingerprint_of_shape(report["shape"])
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


def fingerprint_of_shape(shape: dict[str, str]) -> Fields:
    """Its values were written with `str`, and FTRL's rates were among them."""
    rates = {f"wide.{name}" for name in RATES}
    values = {k: ast.literal_eval(v) for k, v in shape.items() if k != "model" and k not in rates}
    if "deep.layers" in values:
        values["deep.layers"] = list(values["deep.layers"])
    return values | {"model": shape["model"], "feedback": {}}


def _tally(tally: Fields) -> Fields:
    learned = tally["learned"]
    return {"click_rate": learned["clicks"] / max(learned["impressions"], 1)} | tally
