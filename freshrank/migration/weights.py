"""Pads format 1's tables to today's layouts, so that the inputs added since begin with no effect.

Format 1's sizes are written out here. Where its columns stand today is read from the live layouts.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array, Ragged, as_bytes, flatten
from freshrank.kernels.tables import DroppedUpdates, Snapshot
from freshrank.migration.models import RATES, fingerprint_of_shape
from freshrank.models.features import crosses, dense, exposure
from freshrank.models.features.counters import GROUP_MASK, LoggedLayout
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.lift import Lift
from freshrank.schema.features import unexposed
from freshrank.schema.formats import Fields
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD

_HEADS, _GROUPS, _COUNTED_GROUPS, _EXPOSURE, _RECENCY, _OVERLAPS = 2, 18, 13, 4, 18, 15
_FIELDS, _SEQUENCES, _SUMMARIES = 5, 3, 5
_FIELD_GAIN = 0.5  # of dfn
_EXPOSURE_BYTES = 16
_TIGHT = 1e8  # a prior's precision, which its first label brings within the usual limits
_SHARED = 1  # a user's usual say in the shared weights

_LAYOUT = LoggedLayout(_HEADS)


def upgrade_rows(rows: Snapshot, header: Fields) -> Snapshot:
    """The tables of a checkpoint, a snapshot or a delta, given its manifest or its last chunk."""
    rows, sizes = dict(rows), fingerprint_of_shape(header["shape"])
    if "open.serial" in rows:
        for name in ("open", "recent.shown"):
            rows |= _impressions(rows, name, sizes["model"])
        rows["recent.weights"] = as_bytes(np.ones(len(rows["recent.shown.say"])))
    for table, (dtype, upgrade) in _upgrades(sizes).items():
        if count := len(rows.get(f"model.{table}.rows", ())):
            values: Array = rows[f"model.{table}.values"].view(dtype).reshape(count, -1)
            rows[f"model.{table}.values"] = as_bytes(upgrade(values))
    # FTRL's sums now travel with the rates that they were made under.
    rates = [float(header["shape"][f"wide.{name}"]) for name in RATES]
    return rows | {
        "model.wide_rates.rows": np.zeros(1, np.int32),
        "model.wide_rates.values": as_bytes(np.array(rates)),
    }


def _upgrades(sizes: Fields) -> dict[str, tuple[type, Callable[[Array], Array]]]:
    """For each table that has changed, its type and a function of its [rows, values]."""
    if sizes["model"] == "ftrl":
        return {}
    overlaps = _OVERLAPS * (sizes["model"] == "dfn")
    inputs = np.append(_dense_columns(), dense.WIDTH + np.arange(overlaps))
    whitening = partial(_whitening, inputs=inputs, width=dense.WIDTH + overlaps)
    network = partial(_network, sizes=sizes, inputs=inputs, width=dense.WIDTH + overlaps)
    entry_bytes = exposure.ENTRY.itemsize
    return {
        "counters": (np.int32, _without_groups),
        "priors": (np.float64, _priors),
        "company": (np.uint8, lambda old: _spread(old, np.arange(_EXPOSURE_BYTES), entry_bytes)),
        "whitening.transform": (np.float32, whitening),
        "whitening.moments": (np.float32, whitening),
        "network.weights": (np.float32, lambda old: network(old[0], power=-1)),
        "network.moments": (
            np.float32,
            lambda old: np.append(*map(network, old.reshape(2, -1), (1, 2))),
        ),
    }


def _without_groups(counters: Array) -> Array:
    """Until its next label, each is of the bias's group, whose rows are sent most readily."""
    return np.column_stack([counters[:, 0] & ~GROUP_MASK, counters[:, 1:]])


def _impressions(rows: Snapshot, name: str, model: str) -> Snapshot:
    """Each counts once, and is taken for a first showing."""
    count, notes = len(rows[f"{name}.serial"]) // 8, rows.pop(f"{name}.notes").view(np.float32)
    logged = np.zeros((count, Lift(BUILT_IN).logged_width), np.float32)
    if model != "ftrl":
        gradients = _lines(bayesian_lr.INPUT_LINES + np.arange(_GROUPS))
        columns = np.concatenate([_counted(), gradients, _LAYOUT.width + np.arange(_EXPOSURE)])
        width = dense.Dense(1, BUILT_IN, DroppedUpdates()).logged_width + logged.shape[1]
        logged = _spread(notes.reshape(count, len(columns)), columns, width)
        p_click = rows[f"{name}.predicted"].view(np.float64)[CLICK_HEAD::_HEADS]
        logged[:, dense.CLICK_LOGIT] = np.log(p_click / (1 - p_click))
    return {
        f"{name}.say": np.full(count, _SHARED, np.uint8),
        f"{name}.logged": as_bytes(logged),
        f"{name}.batch.exposure": as_bytes(unexposed(count)),
        **flatten(Ragged.blank(count), f"{name}.batch.features"),
    }


def _lines(lines: Any) -> Array:
    return np.add.outer([_LAYOUT.line(line) for line in lines], np.arange(_HEADS)).ravel()


def _counted() -> Array:
    """Where the counters' columns stand now, both as logged and as dense inputs."""
    lines = [*(bayesian_lr.MEANS + np.arange(_GROUPS)), bayesian_lr.LOGIT, bayesian_lr.DEVIATION]
    return np.append(np.arange(_LAYOUT.seen(_COUNTED_GROUPS)), _lines(lines))


def _dense_columns() -> Array:
    rest = np.append(np.arange(_EXPOSURE), exposure.WIDTH + np.arange(_RECENCY))
    return np.append(_counted(), _LAYOUT.line(bayesian_lr.INPUT_LINES) + rest)


def _spread(old: Array, columns: Array, width: int, fill: float = 0) -> Array:
    """`old` is [rows, len(columns)]."""
    new = np.full((len(old), width), fill, old.dtype)
    new[:, columns] = old
    return new


def _priors(old: Array) -> Array:
    """A new group that an old feed's rows already have begins tight, or its variance
    would flatten every prediction. Its prior widens as it proves right.

    Repeats are the exception: lists would go on repeating themselves meanwhile.
    """
    priors = bayesian_lr.Priors(_HEADS).values
    usual = [*range(crosses.WORD, crosses.TRAIT_TOPIC + 1), crosses.REPEAT]
    priors[0, np.delete(np.arange(crosses.GROUPS), usual), :, bayesian_lr.PRECISION] = _TIGHT
    priors[0, :_GROUPS] = old.reshape(_GROUPS, _HEADS, -1)
    return priors


def _whitening(old: Array, inputs: Array, width: int) -> Array:
    """Some vectors and then a square matrix. A new input looks as if it had always been 0."""
    wide = _spread(old.reshape(-1, len(inputs)), inputs, width)
    vectors, matrix = np.split(wide, [-len(inputs)])
    return np.vstack([vectors, _spread(matrix.T, inputs, width).T])


def _network(old: Array, power: int, sizes: Fields, inputs: Array, width: int) -> Array:
    """The flat weights (`power` is -1), or Adam's mean (1) or mean square (2) of their gradients.

    Each goes with that power of its input's scale. A new weight's mean square is a usual one:
    from 0, with the count of steps already high, Adam would take steps several times too long.
    """
    fill, layers = old.mean() if power == 2 else 0, sizes["deep.layers"]
    if sizes["model"] == "dfn":
        return _dfn(old, power, fill, sizes, inputs, width)
    embedded = (_FIELDS + _SEQUENCES) * sizes["deep.embedding_size"]
    columns, units = np.append(inputs, width + np.arange(embedded)), [*layers, _HEADS][0]
    first, rest = np.split(old, [units * len(columns)])
    first = _spread(first.reshape(units, -1), columns, width + embedded, fill)
    shortcut = np.full(_HEADS * (width + embedded), fill)
    return np.concatenate([first, rest, shortcut], axis=None, dtype=np.float32)


def _dfn(old: Array, power: int, fill: float, sizes: Fields, inputs: Array, width: int) -> Array:
    """Its gates pass everything, and nothing reads the sequences' means."""
    from freshrank.models.rankers import dfn  # a process that runs `ftrl` loads no torch

    size, layers = sizes["dfn.size"], sizes["deep.layers"]
    fields, means, rest = _FIELDS * size, _SEQUENCES * size, _SUMMARIES * (size + 1)
    deep = np.concatenate([inputs, width + np.r_[:fields, fields + means : fields + means + rest]])
    deep_width, gains = deep[-1] + 1, np.ones(len(deep), np.float32)
    gains[len(inputs) :][:fields] = (dfn.FIELD_GAIN / _FIELD_GAIN) ** power
    direct = np.append(np.arange(_FIELDS), _FIELDS + _SEQUENCES + np.arange(size + _SUMMARIES))
    # The output reads the last layer or, if there is none, the deep inputs themselves.
    last, last_gains = (np.arange(layers[-1]), np.ones(layers[-1])) if layers else (deep, gains)
    read = np.append(direct, direct[-1] + 1 + last)

    units = layers[0] if layers else 0
    later = units + sum((a + 1) * b for a, b in pairwise(layers))
    from_end = np.cumsum([(_HEADS + 1) * len(read), later, units * len(deep)])[::-1]
    cuts = [_SEQUENCES * (sizes["history"] + 1) * size, *(len(old) - from_end)]
    placing, attention, first, later_layers, output = np.split(old, cuts)
    output = output.reshape(-1, len(read)) * np.append(np.ones(len(direct)), last_gains)
    parts = [
        placing,
        np.full(2 * _SUMMARIES, 1 / dfn.GATE_GAIN if power < 0 else fill),
        attention,
        _spread(first.reshape(units, len(deep)) * gains, deep, deep_width, fill),
        later_layers,
        _spread(output, read, read[-1] + 1, fill),
        np.full((_HEADS + 1) * deep_width, fill),  # the shortcut
        np.full(units * (deep_width + 1), fill),  # the first layer's gate
    ]
    return np.concatenate(parts, axis=None, dtype=np.float32)
