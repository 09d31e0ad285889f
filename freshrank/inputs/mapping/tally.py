"""Signs that a mapping does not fit its records, though each of them can be read."""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from freshrank.config.mapping import WHOLE, Section
from freshrank.config.mapping.conditions import Term
from freshrank.inputs.mapping.fields import Fields, quoted

_STALE = 1_000_000  # records without what earlier ones had
_MOST = 50  # sentences, and values remembered for one


@dataclass
class _Doubt:
    misses: int = 0  # since the last record that spoke against it
    is_refuted: bool = False


class Tally:
    """Counts what each path and each `when` value of the user's own has found."""

    def __init__(self) -> None:
        self.lengths: dict[str, int] = {}  # of each declared vector
        self._doubts: dict[str, _Doubt] = {}
        self._seen: dict[str, Counter[str]] = {}
        self._left_out: Counter[str] = Counter()

    def sentences(self, least: int = 1) -> list[str]:
        """A doubt needs `least` records behind it."""
        found = [f"{text} ({count:,} times)." for text, count in self._left_out.items()]
        for text, doubt in self._doubts.items():
            if doubt.misses >= (_STALE if doubt.is_refuted else least):
                seen = ", ".join(
                    quoted(x) for x, _ in self._seen.get(text, Counter()).most_common(8)
                )
                among = f"the last {doubt.misses:,} records" if doubt.is_refuted else "any record"
                found.append(text.replace("\0", among) + (f" It has {seen}." if seen else ""))
        return found

    def leave_out(self, name: str, why: str) -> None:
        text = f"The value {quoted(name)} is left out, since it {why}"
        if text in self._left_out or len(self._left_out) < _MOST:
            self._left_out[text] += 1

    def note(self, text: str, chances: int, is_refuted: bool) -> None:
        if chances and (text in self._doubts or len(self._doubts) < 10 * _MOST):
            doubt = self._doubts.setdefault(text, _Doubt())
            doubt.misses = 0 if is_refuted else doubt.misses + chances
            doubt.is_refuted |= is_refuted

    def note_section(self, fields: Fields, section: Section, takes: pl.Series) -> None:
        batch, count = fields.batch, int(takes.sum())
        values = "context" if section.role == "impressions" else "attributes"
        paths = {key: section.fields[key] for key in section.named & section.fields.keys()}
        for key, table in ((values, section.values), ("features", section.features)):
            own = (one for one in table if key in section.named and (one[0] or section.name))
            paths |= {f"{key}.{name}".rstrip("."): path for name, path in own if WHOLE not in path}
        for key, own_paths in sorted(paths.items()):
            is_found = any(any(batch.below(path)) for path in own_paths)
            is_found = is_found or bool((batch.filled(own_paths) & takes).any())
            if is_found and key.startswith(("items", values, "features")):
                column = batch.find(own_paths)  # `cards[].typo` finds a list of nothing
                is_found = not isinstance(column, list) or any(map(_has_something, column))
            setting = f"{section.name}.{key}".lstrip(".")
            text = f"The path {' or '.join(own_paths)} ({setting}) finds nothing in \0."
            self.note(text, count, is_found)
        for term in section.asked:
            self._note_term(fields, section, term)

    def _note_term(self, fields: Fields, section: Section, term: Term) -> None:
        wanted = [f"= {x!r}" for x in term.values] + [f"{x} {y!r}" for x, y in term.comparisons]
        where = f" ({section.name})" if section.name else ""
        text = f"{term.path} {wanted[0]}{where} does not hold for \0."
        is_met = bool(fields.meets(term).any())
        self.note(text, fields.batch.size, is_met)
        if not is_met and len(seen := self._seen.setdefault(text, Counter())) < _MOST:
            cells = fields.batch.cells((term.path,)).cast(pl.String).drop_nulls().str.head(80)
            seen.update(dict(cells.rename("").value_counts(sort=True).head(8).iter_rows()))


def _has_something(value: object) -> bool:
    return any(x is not None for x in value) if isinstance(value, list) else value is not None
