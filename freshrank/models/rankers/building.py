"""Finds a ranker's class by its name, builds it, and tries it before anything depends on it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor, nn

from freshrank.config.models import GIVEN_CLASSES
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.models.engines.devices import seeded
from freshrank.models.nn.buffers import stored_tensors
from freshrank.models.rankers.base import Ranker, Spec
from freshrank.models.rankers.dfn import Dfn
from freshrank.models.rankers.head_weights import IrregularError, divide_among_heads
from freshrank.models.rankers.inputs import SAMPLE_ROWS, sample_inputs
from freshrank.models.rankers.wide_deep import WideDeep
from freshrank.schema.heads import BUILT_IN

_CLASSES: dict[str, type[Ranker]] = {"wide-deep": WideDeep, "dfn": Dfn}
_NOT_THE_USERS = "torch", "freshrank", "contextlib"
_ADVICE = "see docs/extending.md"


class Built(NamedTuple):
    """A ranker on the CPU, in eval mode, with what is needed to store it."""

    ranker: Ranker
    owners: dict[str, Array]  # see `divide_among_heads`; a tensor that is left out is all shared
    layout: dict[str, list[int]]  # stored weights fit a ranker only if this is the same


def ranker_class(name: str) -> type[Ranker]:
    """This imports code, so `name` must come from local settings, and never from Kafka."""
    try:
        found = _CLASSES.get(name) or GIVEN_CLASSES.get(name) or resolve_name(name)
    except Exception as error:  # the module's own code may raise anything
        raise FreshrankError(
            f"model = {name!r} cannot be imported ({type(error).__name__}: {error}). Write it as "
            "package.module:Class, and install that package, or put its folder on PYTHONPATH, for "
            "every process."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Ranker)):
        raise FreshrankError(f"model = {name!r} is not a subclass of freshrank.Ranker; {_ADVICE}")
    return found


def build_ranker(name: str, spec: Spec, seed: int) -> Built:
    """The same seed gives the same weights, whatever kinds of feedback there are."""
    kind, names = ranker_class(name), spec.names

    def build(heads: int) -> Ranker:
        wanted = (*names, *(f"kind_{n}" for n in range(len(names), heads)))[:heads]
        with seeded(seed):
            with _blaming(name, "could not be built"):
                ranker = kind(kind.adjust(replace(spec, names=wanted)))
                ranker.eval()
                if torch.get_default_dtype() != torch.float32:
                    ranker.float()
            _try_out(ranker, name)
        return ranker

    with seeded(0), torch.inference_mode(False):
        ranker = build(spec.heads)
        if name not in _CLASSES:
            _try_training(build(spec.heads), name)
        if spec.heads == len(BUILT_IN):
            return Built(ranker, {}, _layout(ranker))
        try:
            base = build(len(BUILT_IN))
            return Built(ranker, divide_among_heads(ranker, base, build), _layout(base))
        except (FreshrankError, IrregularError):  # it is written for just these kinds
            return Built(ranker, {}, _layout(ranker) | {f"heads {' '.join(names)}": []})


def checked_logits(ranker: Ranker, logits: object, rows: int) -> Tensor:
    """As float32, if they have the shape that `forward` must return."""
    expected = [rows, ranker.spec.heads + ranker.has_score_logit]
    if isinstance(logits, Tensor) and list(logits.shape) == expected:
        return logits.float()
    found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
    raise FreshrankError(
        f"{type(ranker).__name__}.forward returned {found}, but must return logits of shape "
        f"[rows, spec.heads{' + 1' * ranker.has_score_logit}], here {expected}; {_ADVICE}"
    )


def _try_out(ranker: Ranker, name: str) -> None:
    """This also gives any lazy layers their sizes."""
    if not hasattr(ranker, "spec"):
        raise FreshrankError(f"model = {name!r} must call super().__init__(spec); {_ADVICE}")
    for own, parameter in ranker.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise FreshrankError(
                f"model = {name!r} has the {parameter.dtype} parameter {own}; make it float32"
            )
    with _blaming(name, "failed on made-up rows"), torch.no_grad():
        together, fewer, alone = (
            checked_logits(ranker, ranker(sample_inputs(ranker.spec, rows)), rows)
            for rows in (SAMPLE_ROWS, 3, 1)
        )
    if not together.isfinite().all():
        raise FreshrankError(
            f"model = {name!r} gives logits that are not finite. Mind that a sequence may be "
            "empty, so that a mean or a softmax over it divides by zero."
        )
    rounding = 1e-3 * (1 + float(together.abs().max()))
    if not all(torch.allclose(few, together[: len(few)], 0, rounding) for few in (fewer, alone)):
        raise FreshrankError(
            f"model = {name!r} gives a row other logits beside other rows, or at random. In eval "
            "mode they must depend on that row alone: let BatchNorm track its running statistics, "
            "and pass training=self.training to dropout."
        )


def _try_training(spare: Ranker, name: str) -> None:
    """One forward and backward pass in train mode, which may change the ranker's buffers."""
    rows, heads = SAMPLE_ROWS, spare.spec.heads
    labels = (torch.arange(rows * heads, dtype=torch.float32) % 3 / 2).view(rows, heads)
    # As large as the linear models' logits can be, so that they cannot pass for chances.
    linear = (8 * labels[:, :1] - 4).requires_grad_()
    with _blaming(name, "failed to train on made-up rows"), torch.enable_grad():
        spare.train()
        logits = checked_logits(spare, spare(sample_inputs(spare.spec)), rows)
        loss = spare.loss(logits + linear, labels)
        leaves = _leaves(loss) if isinstance(loss, Tensor) else set()
        if linear not in leaves:
            raise FreshrankError(
                f"model = {name!r} has a loss with no gradient, so it would learn nothing. Return "
                "a tensor that is made from `logits`, without item(), detach() or numpy."
            )
        loss.sum().backward()  # type: ignore[no-untyped-call]
    if strays := {one for one in leaves if isinstance(one, nn.Parameter)} - {*spare.parameters()}:
        raise FreshrankError(
            f"model = {name!r} uses weights that are not among its parameters, such as one of "
            f"shape {max(list(one.shape) for one in strays)}, so they would be neither trained nor "
            "saved. Make layers in __init__, and keep several in nn.ModuleList or nn.ModuleDict, "
            "not in a list or a dict. Freeze any that are constant with requires_grad_(False)."
        )


def _leaves(result: Tensor) -> set[Tensor]:
    """The tensors that `backward` would give a gradient."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _layout(ranker: Ranker) -> dict[str, list[int]]:
    spec, tensors = ranker.spec, stored_tensors(ranker)
    inputs = {"inputs": [spec.dense_width, spec.fields, spec.embedding_size, *map(int, spec.read)]}
    return inputs | {
        f"{number} {name} {'trained' if tensor.requires_grad else tensor.dtype}": [*tensor.shape]
        for number, (name, tensor) in enumerate(tensors.items())
    }


@contextmanager
def _blaming(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except FreshrankError:
        raise
    except Exception as error:
        lines = [
            f" at {frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
        ]
        raise FreshrankError(
            f"model = {name!r} {what}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
