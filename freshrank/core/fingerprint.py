"""A model's fingerprint: the settings that give its stored tables their meaning.

It travels with every checkpoint and version. The model has three parts, and a changed setting
concerns only some of them. Learning rates are in no fingerprint.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, get_args

import msgspec
from pydantic_core import to_jsonable_python
from xxhash import xxh3_64_hexdigest

from freshrank.config import Settings
from freshrank.config.arms import Arm
from freshrank.config.feedback import FeedbackKind
from freshrank.config.models import ModelName
from freshrank.config.unirec import SHAPE_OPTIONS
from freshrank.errors import FreshrankError
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.schema.heads import Heads, heads_with

Fingerprint = dict[str, Any]  # by dotted name, as JSON holds them

_POOLING = "ftrl", "wide-deep"  # these have no attention, and take a history of any length
_DEEP_SIZES = "layers", "embedding_rows", "embedding_size", "counter_rows"
_HALF_LIVES = "frequency_half_life", "trending_half_life"
_SECTIONS = "wide", "deep", "dfn", "unirec"
_SET_ASIDE = 2  # earlier states of each part


class Part(StrEnum):
    """What begins anew as a whole when a setting that shapes it changes."""

    RANKER = "ranker"
    ITEMS = "item statistics"
    UNIREC = "UniRec model"

    def owns(self, table: str) -> bool:
        return table.startswith(_TABLES[self])


_TABLES = {
    Part.RANKER: ("model.",),
    Part.ITEMS: ("items.", "influence."),
    Part.UNIREC: ("unirec.",),
}


def fingerprint_of(settings: Settings, layout: Mapping[str, object] | None = None) -> Fingerprint:
    """`layout` is a custom ranker's `ranker_layout`."""
    names = ["model", "history", "max_items", "learned_retrieval", *_HALF_LIVES]
    found = {name: getattr(settings, name) for name in names}
    found["feedback"] = {name: kind.value for name, kind in settings.feedback.items()}
    if settings.attributes:
        found["attributes"] = settings.attributes
    options: dict[str, Iterable[str]] = {
        "wide": ("rows", "crossed_clicks"),
        "deep": _DEEP_SIZES if settings.model != "ftrl" else (),
        "dfn": vars(settings.dfn) if settings.model not in _POOLING else (),
        "unirec": SHAPE_OPTIONS if settings.learned_retrieval else (),
    }
    for section, own in options.items():
        found |= {f"{section}.{name}": getattr(getattr(settings, section), name) for name in own}
    if layout:
        found["layout"] = list(layout.items())  # whose order is that of the stored weights
    plain: Fingerprint = msgspec.json.decode(msgspec.json.encode(found))
    return plain


def ranker_key(settings: Settings) -> str:
    """Arms whose settings have the same key would learn the same, and so share one ranker."""
    own = [settings.model, settings.dislike_weight, settings.wide]
    if settings.model != "ftrl":
        own += [settings.deep, settings.seed]
    if settings.model not in _POOLING:
        own.append(settings.dfn)
    return f"r{xxh3_64_hexdigest(msgspec.json.encode(own))}"  # it names a field, too


def arm_digest(settings: Settings, arm: str) -> str:
    """A hash of all the settings in which arms can differ, with those that this one inherits."""
    if arm != CONTROL_ARM and settings.arms[arm].external:
        return "external"
    own = settings.of_arm(arm) if settings.arms else settings
    given = to_jsonable_python({name: value for name, value in own if name in Arm.model_fields})
    return xxh3_64_hexdigest(msgspec.json.encode(given, order="sorted"))


def is_same_input(then: Fingerprint, now: Fingerprint) -> bool:
    """Whether what a ranker logged about an impression then has the same columns now."""
    return all(then[name] == now[name] for name in ("feedback", "history"))


def heads_of(fingerprint: Fingerprint) -> Heads:
    return heads_with(fingerprint["feedback"])


def parts_of(fingerprint: Fingerprint) -> list[Part]:
    return [part for part in Part if part != Part.UNIREC or fingerprint["learned_retrieval"]]


def is_custom(fingerprint: Fingerprint) -> bool:
    return fingerprint["model"] not in get_args(ModelName)


def differences(part: Part, then: Fingerprint, now: Fingerprint) -> str:
    """Why a part stored under `then` cannot be used under `now`, in words. Empty if it can."""
    if part == Part.ITEMS:
        names = ["max_items"]
    elif part == Part.UNIREC:
        own = [name for name in now if name.startswith("unirec.")]
        names = ["learned_retrieval", "max_items", "history", *own]
    else:
        names = ["model", *(name for name in now if name.startswith(("wide.", "deep.", "dfn.")))]
        if now["model"] == then["model"] not in _POOLING:
            names.append("history")
    found = [
        f"{name} was {_as_written(then[name])} and is now {_as_written(now[name])}"
        for name in names
        if then.get(name, now[name]) != now[name]
    ]
    if part == Part.RANKER and not found and then.get("layout") != now.get("layout"):
        return f"the parameters or buffers of {now['model']} have changed"
    return ", ".join(found)


def check_rollback(then: Fingerprint, now: Fingerprint) -> None:
    if changed := differences(Part.RANKER, then, now):
        raise FreshrankError(
            f"that version has another ranker ({changed}); to return to it, change that back and "
            "restart the trainer"
        )


def worth_setting_aside(earlier: Sequence[Fingerprint], now: Fingerprint) -> set[int]:
    """Which of these checkpoints, the oldest first, would undo a change if it were set back.

    They are the last of each part's latest other states, and the last with each lost kind.
    """
    newest_first, kept = range(len(earlier) - 1, -1, -1), set()
    for part in Part:
        seen = [now]
        for index in newest_first:
            then = earlier[index]
            is_other = part in parts_of(then) and all(differences(part, then, one) for one in seen)
            if is_other and len(seen) <= _SET_ASIDE:
                seen.append(then)
                kept.add(index)
    with_lost_kinds = (i for i in newest_first if set(heads_of(earlier[i])) - set(heads_of(now)))
    return kept | set(list(with_lost_kinds)[:1])


def with_lost_rankers(earlier: Sequence[Sequence[str]], now: Sequence[str]) -> set[int]:
    """The last of these checkpoints, if any, with an arm's ranker that is gone or not sound now."""
    return set([index for index, then in enumerate(earlier) if set(then) - set(now)][-1:])


def settings_for(fingerprint: Fingerprint, local: Settings) -> Settings:
    """The local settings, changed to fit tables that were stored under this fingerprint.

    A fingerprint may have come over the network, so it never names a class to import: where it
    has a custom ranker that no local arm has, `model` is `ftrl`.
    """
    names = "history", "max_items", "learned_retrieval", *_HALF_LIVES
    update = {name: fingerprint[name] for name in names}
    named = local.model, *(arm.model for arm in local.arms.values() if arm.model)
    is_known = not is_custom(fingerprint) or fingerprint["model"] in named
    update["model"] = fingerprint["model"] if is_known else "ftrl"
    for section in _SECTIONS:
        options = getattr(local, section)
        fields = {
            name: fingerprint.get(f"{section}.{name}", v) for name, v in vars(options).items()
        }
        update[section] = msgspec.convert(fields, type(options))
    update["feedback"] = {k: FeedbackKind(value=v) for k, v in fingerprint["feedback"].items()}
    update["attributes"] = fingerprint.get("attributes", {})
    shared = {head.name for head in heads_of(fingerprint) if head in local.heads}
    objective = {name: weight for name, weight in local.objective.items() if name in shared}
    update["objective"] = objective if any(objective.values()) else {}
    return local.model_copy(update=update)


def _as_written(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
