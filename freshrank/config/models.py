"""The models' hyperparameters. `docs/ranking.md` explains each one."""

import math
import re
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, get_args

ModelName = Literal["ftrl", "wide-deep", "dfn"]
DeviceName = Literal["auto", "cpu", "cuda"]

# Rankers that were given as classes, by name. One from a notebook or a function cannot be imported.
GIVEN_CLASSES: dict[str, type] = {}


def model_name(given: object) -> str:
    """The setting `model`: a built-in name, or a ranker's class as `package.module:Class`."""
    if isinstance(given, type):
        name = f"{given.__module__}:{given.__qualname__}"
        GIVEN_CLASSES[name] = given
        return name
    if isinstance(given, str) and (
        given in (*get_args(ModelName), *GIVEN_CLASSES) or re.fullmatch(r"[\w.]+:[\w.<>]+", given)
    ):
        return given
    raise ValueError(
        f"should be {', '.join(map(repr, get_args(ModelName)))}, or the class of a ranker of your "
        f"own as 'package.module:Class', not {given!r}"
    )


@dataclass(frozen=True)
class Options:
    """A section of settings. It refuses numbers that would divide by zero or learn backwards."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            zero_allowed = field.name in self.may_be_zero
            for number in value if isinstance(value, tuple) else (value,):
                if isinstance(number, bool) or (number == 0 and zero_allowed):
                    continue
                if not 0 < number < math.inf:
                    least = "0 or more" if zero_allowed else "above 0"
                    raise ValueError(f"{field.name} must be {least}, not {number}")


@dataclass(frozen=True)
class WideOptions(Options):
    """The settings of FTRL, under `[wide]`."""

    may_be_zero = ("l1", "l2", "crossed_clicks")

    rows: int = 1 << 22
    alpha: float = 0.1
    beta: float = 1.0
    l1: float = 0.05
    l2: float = 0.5
    max_n: float = 2500.0
    crossed_clicks: int = 5


@dataclass(frozen=True)
class DeepOptions(Options):
    """The settings of any neural ranker and its inputs, under `[deep]`."""

    minibatch: int = 128
    max_minibatch: int = 1024
    rows_per_second: int = 200
    layers: tuple[int, ...] = (64, 32)
    learning_rate: float = 0.001
    embedding_rows: int = 1 << 19
    embedding_size: int = 8
    embedding_rate: float = 0.025
    counter_rows: int = 3 << 20
    tuned_cuda: bool = False


@dataclass(frozen=True)
class DfnOptions(Options):
    """The settings of the Deep Feedback Network's attention, under `[dfn]`."""

    size: int = 16
    heads: int = 2
    attention_units: int = 16
    clicks: bool = True
    dislikes: bool = True
    unclicks: bool = True
    external_attention: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % self.heads:
            raise ValueError(f"size ({self.size}) must be a multiple of heads ({self.heads})")


# The sizes in the DFN paper, as settings. It gives no heads or units: those are its code's.
DFN_PAPER: dict[str, object] = {
    "history": 30,
    "deep": {"minibatch": 64, "max_minibatch": 64, "layers": (32, 16)},
    "dfn": {"size": 64, "heads": 4, "attention_units": 32},
}
