"""Exact top-k over the live catalogue."""

import numpy as np
import torch

from freshrank.columns import Array, Ragged
from freshrank.models.unirec.inputs import NO_SLOT, Histories, ItemFacts
from freshrank.models.unirec.model import UniRec

_MAX_SCORES = 1 << 22  # held at once


class Index:
    """The live items' vectors side by side. Build another when the model's tables change."""

    def __init__(self, model: UniRec, items: ItemFacts, removed: Array) -> None:
        self._model = model
        self._items = items
        slots, chances = model.prior()
        offered = ~np.isin(slots, items.slots(removed))
        self._slots = slots[offered]
        self._keys = items.keys(self._slots)
        self._vectors = model.vectors[self._slots]
        self._log_prior = torch.from_numpy(np.log(chances[offered])).to(self._vectors)

    def search(self, histories: Histories, excluded: Ragged, count: int) -> Array:
        """Each user's best `count` keys, without those `excluded` for them, padded with 0."""
        found = np.zeros((len(histories.keys), count), np.int64)
        if not len(self._keys) or not len(found):
            return found
        owners = np.repeat(np.arange(len(found)), excluded.sizes)
        slots = self._items.slots(excluded.values[: len(owners)])
        columns = np.searchsorted(self._slots, slots).clip(max=len(self._slots) - 1)
        owners[self._slots[columns] != slots] = NO_SLOT

        queries, step = self._model.queries(histories), max(_MAX_SCORES // len(self._keys), 1)
        for start in range(0, len(found), step):
            scores = torch.addmm(self._log_prior, queries[start : start + step], self._vectors.T)
            theirs = (start <= owners) & (owners < start + step)
            scores[owners[theirs] - start, columns[theirs]] = -torch.inf
            values, best = scores.topk(min(count, len(self._keys)))
            keys = self._keys[best.cpu().numpy()] * values.isfinite().cpu().numpy()
            found[start : start + step, : keys.shape[1]] = keys
        return found
