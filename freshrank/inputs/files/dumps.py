"""A dump of several topics' values, which does not say which topic each record is from."""

import numpy as np
import polars as pl

from freshrank.config.mapping import TOPIC, Mapping, Section
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.fields import Fields
from freshrank.kernels.columns import Array


def with_topics(batch: Batch, mapping: Mapping) -> Batch:
    """Give each record that has none the topic whose sections fit it best. A tie is a fault."""
    topics = list({repr(mapping.of_topic(topic)): topic for topic in mapping.topics}.values())
    if len(topics) < 2 or (has_topic := batch.filled((TOPIC,))).all():
        return batch
    fields = Fields(batch)
    each = ([_fit(fields, one) for one in mapping.of_topic(topic).sections] for topic in topics)
    fits = np.array([np.max(own, 0) for own in each]) * ~has_topic.to_numpy()
    best = fits.max(0)
    for record in np.flatnonzero((best > 0) & ((fits == best).sum(0) > 1)).tolist():
        rivals = " or ".join(np.array(topics)[fits[:, record] == best[record]])
        batch.errors[record] = (
            f"this could be a record of {rivals}; dump with `kcat -J` or `rpk topic consume`, or "
            f"give each record its topic in a field {TOPIC}"
        )
    batch.fill(TOPIC, pl.Series(topics)[fits.argmax(0)].set(pl.Series(best == 0), None))
    return batch


def _fit(fields: Fields, section: Section) -> Array:
    """3 if `when` takes a record, 2 if it can judge it, and 1 if it has all that is needed."""
    batch, paths = fields.batch, section.fields
    if judged := tuple(term.path for table in section.when for term in table):
        is_taken = fields.holds(section.when, None)
        return (2 * batch.filled(judged).cast(pl.Int64) + is_taken.cast(pl.Int64)).to_numpy()
    needed = [paths.get("user"), paths.get("item", ()) + paths.get("items", ())]
    if section.role in ("items", "users"):
        values = tuple(path for _, own in section.values for path in own)
        needed = [paths[section.role.removesuffix("s")], values]
    return np.asarray(np.all([batch.filled(own or ()).to_numpy() for own in needed], 0), int)
