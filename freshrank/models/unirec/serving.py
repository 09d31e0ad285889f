"""A one-block encoder in numpy. For a lone user, torch spends most of its time on dispatch."""

import math

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array, distinct_and_places
from freshrank.models.unirec import times
from freshrank.models.unirec.encoder import NORM_EPSILON, QUERY_NORM, Encoder
from freshrank.models.unirec.inputs import Sequences


class QuickEncoder:
    """It reads the encoder's own memory, which must be the host's, and so never falls behind."""

    def __init__(self, encoder: Encoder, options: UniRecOptions) -> None:
        self._options = options
        self._weights = {
            name.rpartition("blocks.0.")[2]: parameter.detach().numpy()
            for name, parameter in encoder.named_parameters()
        }

    def __call__(self, items: Array, sequences: Sequences) -> Array:
        """What `Encoder` gives for these clicks' vectors, without noise."""
        weights, options = self._weights, self._options
        x = np.concatenate([items, self._times(sequences)], 2)
        x += weights["positions"][: x.shape[1]]
        y = self._attend(x, sequences.present) + weights["residual"] * x[:, 0]
        y -= y.sum(1, keepdims=True) / y.shape[1]
        y /= np.sqrt(np.square(y).sum(1, keepdims=True) / y.shape[1] + NORM_EPSILON)
        y = y * weights["norm.weight"] + weights["norm.bias"]
        expanded = np.maximum(y @ weights["expand.weight"].T + weights["expand.bias"], 0)
        y += expanded @ weights["contract.weight"].T + weights["contract.bias"]
        queries: Array = y @ weights["output"] * (QUERY_NORM / math.sqrt(options.size))
        return queries

    def _attend(self, x: Array, present: Array) -> Array:
        weights, size = self._weights, self._options.size
        query, key = weights["attention.query"], weights["attention.key"].mT
        if self._options.mixture_attention:
            shares = _softmax(weights["attention.mixture"])[:, :, None, None]
            halves = [
                x[:, 0, half] @ query[:, half] @ key[:, :, half] * shares[:, number]
                for number, half in enumerate((slice(size), slice(size, None)))
            ]
            probes = np.concatenate(halves, 2)
        else:
            probes = x[:, 0] @ query @ key
        scores = probes.swapaxes(0, 1) @ x.mT * query.shape[2] ** -0.5
        scores += weights["attention.recency"][:, : x.shape[1]]
        np.copyto(scores[:, :, 1:], -np.inf, where=~present[:, None, 1:])
        heads = (_softmax(scores) @ x).swapaxes(0, 1) @ weights["attention.value"]
        attended: Array = heads.swapaxes(0, 1).reshape(len(x), x.shape[2])
        return attended

    def _times(self, sequences: Sequences) -> Array:
        bins = times.gap_bins(sequences.times_s, sequences.present)
        bins *= self._options.interval_view or self._options.calendar_view
        vectors: Array = self._weights["times.gaps"][bins - 1] * (bins > 0)[:, :, None]
        dated, hours = times.dated_hours(sequences)
        if len(hours):
            distinct, inverse = distinct_and_places(hours)
            vectors[dated] = self._calendar(distinct)[inverse]
        return vectors

    def _calendar(self, hours: Array) -> Array:
        rho, amplitudes, bias, join = (
            self._weights[f"times.calendar.{name}"]
            for name in ("rho", "amplitudes", "bias", "join")
        )
        angles = times.harmonics(times.calendar_fields(hours))[..., None] * (10**-rho)[:, None]
        waves = np.concatenate([np.sin(angles), np.cos(angles)], 2)
        values = np.einsum("hfwu,fwu->hfu", waves, amplitudes) + bias
        vectors: Array = values.reshape(len(hours), -1) @ join
        return vectors


def _softmax(scores: Array) -> Array:
    powers: Array = np.exp(scores - scores.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers
