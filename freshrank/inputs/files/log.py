"""A log that has been read and checked: its events, and the attributes that it holds itself."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from freshrank.inputs.files.listing import Listing
from freshrank.inputs.files.passes import Pass
from freshrank.inputs.files.spill import Spill, zeros
from freshrank.inputs.mapping.rows import NUMBER, Mapped, complete, decoded
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE, kind_and_key
from freshrank.schema.heads import BUILT_IN

FEEDBACK = "feedback."  # begins the name of a flat log's column for a declared kind
SAMPLING = 128  # of so many events, one's time is kept in memory
_OF_FLAT = ["user", "item", "ts", "click", "dislike", "position", "context"]
_OF_EVENTS = ["kind", "user", "item", "ts", "id", "impression", "position", "context", "slate"]
_SHOWN = pl.col("kind") == IMPRESSION


class Counts(NamedTuple):
    """A log's impressions, clicks and dislikes."""

    shown: int  # items, each of a slate's counted
    clicks: int
    dislikes: int


class Log(Pass):
    """Its events are in the input's order, which need not be the order of time."""

    def _begin(self) -> None:
        self.is_flat = self.has_own_feedback = self.mapping.is_flat
        self.listing, self.notes = Listing(), list[str]()  # remarks that are no warning
        self.times: list[Array] = []
        self.span = 2**62, 0  # the earliest and the latest time of a row
        self.ids = Counter[str]()  # the rows with an `id`, and those that name an `impression`
        self._found = Counter[tuple[int, int, bool]]()  # by kind, head and undo
        self._contexts: dict[str, int] = {}
        self._spill, self._chunks = Spill(), list[Callable[[], pl.DataFrame]]()
        self._numbers: list[Callable[[], pl.DataFrame]] = []

    def _add(self, mapped: Mapped) -> None:
        rows, is_event = mapped.rows, pl.col("kind") < PROFILE
        if (rows["kind"] >= PROFILE).any():
            # An update with no time of its own has that of the latest event before it.
            latest = pl.when(is_event).then("ts").cum_max().forward_fill()
            before = pl.lit(self.span[1] if self.times else None, pl.Int64)
            self.listing.add(mapped, pl.col("ts").fill_null(pl.max_horizontal(latest, before)))
            rows = rows.filter(is_event)
        if rows.is_empty():
            return
        rows = self._with_objects(self._numbered(rows), mapped.objects)
        self._count(rows)
        if asked := [name for name in rows.columns if name.startswith(NUMBER)]:
            self._numbers.append(self._spill.put(rows.filter(_SHOWN).select(asked)))
        self._chunks.append(self._spill.put(rows.drop("record", *asked)))

    def _numbered(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Shown items are counted, and so is feedback, but a flat log's has its row's number."""
        shown = self.counts.shown
        if self.is_flat:
            return rows.with_columns(row=pl.col("record").cast(pl.Int64) + shown)
        earlier = pl.when(_SHOWN).then(shown).otherwise(self._found.total() - shown)
        return rows.with_columns(row=earlier + pl.int_range(pl.len()).over(_SHOWN))

    def _with_objects(self, rows: pl.DataFrame, objects: pl.Series) -> pl.DataFrame:
        """From the batch's indices to the whole log's, and to the features' own text."""
        own = complete(rows, "context")["context"]
        used = own.filter(rows["kind"] == IMPRESSION) if self.is_flat else own
        indices, texts = np.zeros(len(objects), np.uint32), objects.to_list()
        for index in used.unique(maintain_order=True).to_list():
            indices[index] = self._contexts.setdefault(texts[index], len(self._contexts))
        if "features" in rows.columns:
            rows = rows.with_columns(features=objects.replace("{}", None)[rows["features"]])
        return rows.with_columns(context=indices[own.to_numpy()])

    def _count(self, rows: pl.DataFrame) -> None:
        is_shown = rows["kind"] == IMPRESSION
        feedback = complete(rows.drop("user", "item").filter(~is_shown), "head", "undo")
        for kind, head, undo, count in feedback.group_by("kind", "head", "undo").len().rows():
            self._found[kind, head, undo] += count
        self._found[IMPRESSION, 0, False] += rows.height - feedback.height
        for name, among in (("id", is_shown), ("impression", ~is_shown)):
            self.ids[name] += rows[name].filter(among).count() if name in rows.columns else 0
        self.has_own_feedback |= "own" in rows.columns and rows["own"].any()
        times = rows["ts"].to_numpy()
        self.times.append(times[::SAMPLING].copy())
        self.span = min(self.span[0], int(times.min())), max(self.span[1], int(times.max()))

    def numbers(self, name: str) -> Array:
        """What the `Number` of this name has read, by each shown item's `row`."""
        found, start = zeros(self.counts.shown, np.float64), 0
        for part in (chunk()[NUMBER + name] for chunk in self._numbers):
            found[start : start + len(part)] = part.to_numpy()
            start += len(part)
        return found

    @property
    def counts(self) -> Counts:
        return Counts(*(self._found[kind, 0, False] for kind in (IMPRESSION, CLICK, DISLIKE)))

    @property
    def actions(self) -> dict[str, int]:
        """How many events there are of each declared kind, and under "undo" of those, if any."""
        counts = {x.name: self._found[ACTION, x.key, False] for x in self.heads[len(BUILT_IN) :]}
        undos = sum(count for (*_, undo), count in self._found.items() if undo)
        return counts | ({"undo": undos} if undos else {})

    @property
    def size(self) -> int:
        """How many events it stands for."""
        return self._found.total() + len(self.listing.later)

    @cached_property
    def contexts(self) -> list[Attributes]:
        """The distinct ones, in the order of their first use."""
        return list(map(decoded, self._contexts))

    def events(self, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
        """Chunks with row, and some of `mapping.rows.COLUMNS`. Here context is an index into
        `contexts`, and features are JSON. Feedback with no time of its own is delayed."""
        for rows in (chunk() for chunk in self._chunks):
            is_own = ~_SHOWN if self.is_flat else complete(rows, "own")["own"]
            yield rows.with_columns(pl.col("ts") + is_own.cast(pl.Int64) * int(feedback_delay_ms))

    def chunks(self) -> Iterator[pl.DataFrame]:
        """A flat log's rows with their labels, or any other's events, in fixed columns."""
        has_actions = any(self.actions.values())
        for rows in map(complete_log, self.events(0)):
            if not self.is_flat:
                yield rows.select(*_OF_EVENTS, *(["head", "value", "undo"] if has_actions else []))
                continue
            shown, labels = rows.filter(_SHOWN), dict[str, Array]()
            for head in self.heads:
                kind, key = kind_and_key(head)
                own, label = rows.filter(kind=kind, head=key), np.zeros(shown.height)
                label[own["row"] - shown["row"][0]] = own["value"] if head.numeric else 1
                labels |= (
                    {head.name: label > 0} if head in BUILT_IN else {FEEDBACK + head.name: label}
                )
            yield shown.with_columns(**labels).select(*dict.fromkeys([*_OF_FLAT, *labels]))

    @cached_property
    def rows(self) -> pl.DataFrame:
        """All of `chunks`, in memory."""
        return pl.concat(self.chunks())

    @property
    def shown(self) -> pl.DataFrame:
        return self.rows if self.is_flat else self.rows.filter(_SHOWN)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows, however the file was saved.

        Event ids derive from this, so the bytes hashed are ours and not a library's layout.
        Changing them would make a log that is sent again count twice. Declared kinds are left out,
        so that one which is declared later can be sent alone.
        """
        height, spill = self.counts.shown if self.is_flat else self._found.total(), Spill()
        digest = hashlib.sha256(json.dumps([height, self.contexts], sort_keys=True).encode())
        chunks = [{x.name: spill.put(x.to_frame()) for x in rows} for rows in self.chunks()]
        for name in (name for name in chunks[0] if not name.startswith(FEEDBACK)):
            for cells in (chunk[name]().to_series() for chunk in chunks):
                if is_text := cells.dtype == pl.String:
                    cells = cells.str.len_bytes().fill_null(0)
                form = "<u4" if is_text else "<f8" if cells.dtype.is_float() else "<i8"
                digest.update(cells.to_numpy().astype(form).tobytes())
            for chunk in chunks if is_text else ():
                digest.update(chunk[name]().to_series().str.join("").item().encode())
        return digest.hexdigest()[:16]


def complete_log(events: pl.DataFrame) -> pl.DataFrame:
    """Some of `Log.events`, with every column."""
    features = pl.col("features") if "features" in events.columns else pl.lit(None, pl.String)
    return complete(events, *_OF_EVENTS, "head", "value", "undo").with_columns(features=features)
