"""Signs that a mapping does not fit its records, though each of them can be read."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from freshrank.config.mapping import TOPIC, WHOLE, Section
from freshrank.config.mapping.conditions import Term
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.faults import quoted
from freshrank.inputs.mapping.fields import Fields
from freshrank.inputs.mapping.rows import decoded

_STALE = 1_000_000  # records without what earlier ones had
_MOST = 50  # sentences, and values remembered for one
_SLATES_JUDGED = 50  # of a batch


@dataclass
class _Doubt:
    advice: str  # without any, its sentence ends by saying how many records it rests on
    misses: int = 0  # since the last record that spoke against it
    is_refuted: bool = False
    seen: Counter[str] = field(default_factory=Counter)  # in place of the value that is wanted


class Tally:
    """Counts what each path and each `when` value of the user's own has found."""

    def __init__(self) -> None:
        self.lengths: dict[str, int] = {}  # of each declared vector
        self._doubts: dict[str, _Doubt] = {}  # by the beginning of its sentence
        self._left_out: Counter[str] = Counter()

    def sentences(self, least: int = 1, *, with_values: bool) -> list[str]:
        """A doubt needs `least` records behind it. Values may be personal."""
        found = [f"{x} ({f'{n:,} times' if n > 1 else 'once'})." for x, n in self._left_out.items()]
        for claim, doubt in self._doubts.items():
            if doubt.misses >= (_STALE if doubt.is_refuted else least):
                among = f"the last {doubt.misses:,} records" if doubt.is_refuted else "any record"
                seen = ", ".join(quoted(x) for x, _ in doubt.seen.most_common(8) if with_values)
                found.append(f"{claim} {doubt.advice or among}." + f" It has {seen}." * bool(seen))
        return found

    def leave_out(self, name: str, why: str) -> None:
        text = f"The value {quoted(name)} is left out, since it {why}"
        if text in self._left_out or len(self._left_out) < _MOST:
            self._left_out[text] += 1

    def note_section(self, fields: Fields, section: Section, takes: pl.Series) -> None:
        batch, count = fields.batch, int(takes.sum())
        values = "context" if section.role == "impressions" else "attributes"
        written = {key: section.fields[key] for key in section.named & section.fields.keys()}
        for key, table in ((values, section.values), ("features", section.features)):
            own = (one for one in table if key in section.named and (one[0] or section.name))
            written |= {f"{key}.{name}".rstrip("."): x for name, x in own if WHOLE not in x}
        for key, paths in sorted(written.items()):
            is_found = any(map(batch.below, paths)) or (batch.filled(paths) & takes).any()
            if is_found and key.startswith(("items", values, "features")):
                column = batch.find(paths)  # `cards[].typo` finds a list of nothing
                is_found = not isinstance(column, list) or any(map(_has_something, column))
            claim = (
                f"The path {' or '.join(paths)} ({section.setting(key) or key}) finds nothing in"
            )
            self._note(claim, count, is_found)
        choosing = {term.path for table in section.when for term in table}
        for term in section.asked:  # those of `removed` are judged only where `when` holds
            is_removal = section.role == "items" and term.path not in choosing
            self._note_term(
                fields, section, term, takes if is_removal else batch.readable(section.topics)
            )

    def note_lists_per_card(self, rows: pl.DataFrame, objects: list[str]) -> None:
        if "context" not in rows.columns:
            return
        slates = rows.select("context", "size", "rank").filter(pl.col("size") > 1, rank=0)
        for index, size, _ in slates.head(_SLATES_JUDGED).rows():
            for name, value in decoded(objects[index]).items():
                if isinstance(value, list):
                    claim = f"The context {quoted(name)} has a value for each card;"
                    self._note(claim, 1, len(value) != size, "map it under features")

    def note_topics(self, batch: Batch, mapped: list[str]) -> None:
        if mapped and TOPIC in batch.headers:
            for topic in set(batch.cells((TOPIC,)).unique().drop_nulls()).difference(mapped):
                claim = f"No section reads the topic {quoted(str(topic))};"
                self._note(claim, 1, False, f"they read {', '.join(mapped)}")

    def _note_term(self, fields: Fields, section: Section, term: Term, among: pl.Series) -> None:
        wanted = [f"= {x!r}" for x in term.values] + [f"{x} {y!r}" for x, y in term.comparisons]
        where = f" ({section.name})" if section.name else ""
        is_met = (fields.meets(term) & among).any()
        claim = f"{term.path} {wanted[0]}{where} does not hold for"
        doubt = self._note(claim, int(among.sum()), is_met)
        if not is_met and len(doubt.seen) < _MOST:
            cells = fields.batch.cells((term.path,)).filter(among).cast(pl.String).drop_nulls()
            doubt.seen.update(
                dict(cells.str.head(80).rename("").value_counts(sort=True).head(8).rows())
            )

    def _note(self, claim: str, chances: int, is_refuted: bool, advice: str = "") -> _Doubt:
        doubt = self._doubts.get(claim, _Doubt(advice))
        if chances and (claim in self._doubts or len(self._doubts) < 10 * _MOST):
            self._doubts[claim] = doubt
            doubt.misses = 0 if is_refuted else doubt.misses + chances
            doubt.is_refuted |= is_refuted
        return doubt


def _has_something(value: object) -> bool:
    return any(x is not None for x in value) if isinstance(value, list) else value is not None
