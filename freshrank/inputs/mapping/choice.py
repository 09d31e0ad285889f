"""Which records each section takes."""

import operator
from functools import reduce

import polars as pl

from freshrank.config.mapping import Mapping, Section
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.faults import Fault
from freshrank.inputs.mapping.fields import Fields
from freshrank.schema.heads import Heads


def choose_records(fields: Fields, mapping: Mapping, heads: Heads) -> list[pl.Series]:
    """A mask for each section. A record may be in several, or in none."""
    matches = [_matches(fields, mapping, one) for one in mapping.sections]
    if not mapping.is_tabular:
        _refuse_strangers(fields, mapping, ~reduce(operator.or_, matches))
        pairs = zip(mapping.sections, matches, strict=True)
        matches = [own & ~_shows_nothing(fields.batch, one) for one, own in pairs]
    # A click that comes without its watch time is still a click, and a slate without its click
    # is still a slate. What serves no section in full is left to be refused.
    whole = [
        own & ~_lacks(fields, mapping, one, heads) if own.any() else own
        for one, own in zip(mapping.sections, matches, strict=True)
    ]
    is_served = reduce(operator.or_, whole)
    return [full | (own & ~is_served) for full, own in zip(whole, matches, strict=True)]


def _matches(fields: Fields, mapping: Mapping, section: Section) -> pl.Series:
    among = fields.batch.readable(section.topics)
    own, is_gone = (
        fields.holds(section.when, among, section.setting("when")),
        fields.batch.is_tombstone,
    )
    # A tombstone has no fields to tell its kind by, so its topic must.
    if section.role in ("items", "users") and mapping.is_alone(section):
        return among & (own | is_gone)
    return among & own & ~is_gone


def _shows_nothing(batch: Batch, section: Section) -> pl.Series:
    """As a search with no results does."""
    slates = batch.find(section.fields.get("items", ()))
    if section.role != "impressions" or not isinstance(slates, list):
        return ~batch.everywhere
    return pl.Series([one == [] for one in slates]) & ~batch.filled(section.fields.get("item", ()))


def _lacks(fields: Fields, mapping: Mapping, section: Section, heads: Heads) -> pl.Series:
    batch, paths, lacks = fields.batch, section.fields, ~fields.batch.everywhere
    if any(head.numeric and head.name == section.kind for head in heads):
        lacks = ~batch.filled(paths.get("value", ())) & ~fields.holds(section.retracts, None)
    twins = [x for x in mapping.sections if (x.when, x.topics) == (section.when, section.topics)]
    if section.role in ("impressions", "feedback") and len(twins) > 1:
        lacks |= ~batch.filled(paths.get("items", ()) + paths.get("item", ()))
    return lacks


def _refuse_strangers(fields: Fields, mapping: Mapping, untaken: pl.Series) -> None:
    """A record of another kind is passed over. One that has no kind at all is at fault."""
    if not untaken.any():
        return
    batch = fields.batch
    untaken &= batch.readable(mapping.topics)
    terms = (term for one in mapping.sections for table in one.when for term in table)
    paths = tuple(dict.fromkeys(term.path for term in terms))
    for bad, reason in (
        (batch.is_tombstone, "the record has no value"),
        (~batch.filled(paths), f"the record has no {' or '.join(paths)} to tell its kind by"),
    ):
        if len(records := (untaken & bad).arg_true()):
            fields.faults.append(Fault(records, reason))
