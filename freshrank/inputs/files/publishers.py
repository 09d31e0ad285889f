"""The public data sets' own files, for `--format`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from freshrank.config.logs import FormatName
from freshrank.inputs.files.table import SEVERAL

LIKED_FROM, DISLIKED_UP_TO = 4, 2  # stars


class Attribute(NamedTuple):
    """The column that holds an attribute, and what makes its cells fit to read."""

    column: str
    rewrite: Callable[[pl.Series], pl.Series] | None = None


@dataclass(frozen=True)
class Publisher:
    """Where a data set's own files keep each field, by columns in lower case.

    `attributes` lists all that is used of an attribute file.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    feedback: Mapping[str, str] = field(default_factory=dict)  # for the kinds that are declared
    rating: str | None = None  # the column that gives both labels
    outcomes: frozenset[str] = frozenset()  # known only after the item was shown
    attributes: Mapping[str, Mapping[str, Attribute]] = field(default_factory=dict)


def _commas_to_bars(cells: pl.Series) -> pl.Series:
    return cells.str.replace_all(",", SEVERAL, literal=True)


def _year_in_title(cells: pl.Series) -> pl.Series:
    return cells.str.extract(r"\((\d{4})\)$")


PUBLISHERS: dict[FormatName | None, Publisher] = {
    None: Publisher(),
    "kuairand": Publisher(
        columns={
            "user": "user_id",
            "item": "video_id",
            "ts": "time_ms",
            "click": "is_click",
            "dislike": "is_hate",
            "context.tab": "tab",
        },
        feedback={
            **{name: f"is_{name}" for name in ("like", "follow", "comment", "forward")},
            "profile_enter": "is_profile_enter",
            "watch_ms": "play_time_ms",
        },
        outcomes=frozenset(
            {
                *("is_click", "is_like", "is_follow", "is_comment", "is_forward", "is_hate"),
                *("is_profile_enter", "long_view", "play_time_ms"),
                *("profile_stay_time", "comment_stay_time"),
                *("show_cnt", "play_cnt", "like_cnt"),  # these mark the file of video statistics
            }
        ),
        attributes={
            "item": {
                "author": Attribute("author_id"),
                "video_type": Attribute("video_type"),
                "upload_type": Attribute("upload_type"),
                "duration_ms": Attribute("video_duration"),
                "tags": Attribute("tag", _commas_to_bars),
            },
            "user": {
                "activity": Attribute("user_active_degree"),
                "follows": Attribute("follow_user_num_range"),
                "fans": Attribute("fans_user_num_range"),
                "registered": Attribute("register_days_range"),
            },
        },
    ),
    "movielens": Publisher(
        columns={"user": "userid", "item": "movieid", "ts": "timestamp"},
        rating="rating",
        outcomes=frozenset({"rating", "tag"}),
        attributes={
            "item": {"year": Attribute("title", _year_in_title), "genres": Attribute("genres")}
        },
    ),
}
