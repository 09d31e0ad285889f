"""What the engine does for a ranker of the user's own."""

import numpy as np
import pytest
import torch
from torch import nn

from freshrank import FreshrankError, Ranker
from freshrank.config import load_settings
from freshrank.kernels import tables
from freshrank.kernels.columns import take
from freshrank.models.engines.devices import torch_threads
from freshrank.models.rankers.dfn import Dfn
from freshrank.models.registry import ranker_layout
from tests.models.networks import HISTORY, gathered, new_engine, outcomes, random_batch, step


def ranker_with(forward, **members):
    """Each member is made from the spec. A tensor becomes a buffer."""

    def build(self, spec):
        Ranker.__init__(self, spec)
        self.output = nn.Linear(spec.dense_width, spec.heads)
        for name, make in members.items():
            made = make(spec)
            is_buffer = torch.is_tensor(made) and not isinstance(made, nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, made)

    return type("Own", (Ranker,), {"__init__": build, "forward": forward})


def plain(self, inputs):
    return self.output(inputs.dense)


def trained(ranker, sizes=(20, 20, 20), **settings):
    engine = new_engine(ranker, deep={"learning_rate": 0.03}, **settings)
    for seed, size in enumerate(sizes):
        step(engine, random_batch(size, seed), seed)
    return engine


def logits(engine):
    return engine.predict(gathered(engine, random_batch(9, seed=9)))


def loaded(engine, source):
    tables.load(engine.tables(), tables.snapshot(source.tables()), whole=True)
    return engine


class Forgot(Ranker):
    def __init__(self, spec):
        nn.Module.__init__(self)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("Mine", "should be 'ftrl', .* 'package.module:Class'"),
        ("no_such_package.rankers:Mine", "No module named 'no_such_package'.*PYTHONPATH"),
        ("json:Mine", "has no attribute 'Mine'"),
        ("json:loads", "not a subclass of freshrank.Ranker"),
        (nn.Linear, "not a subclass of freshrank.Ranker"),
        (Ranker, "must define forward"),
        (Forgot, r"must call super\(\).__init__\(spec\)"),
        (
            ranker_with(plain, bad=lambda spec: spec.width),
            "could not be built at .*rankers.py:.*width",
        ),
        (ranker_with(lambda s, x: s.output(x.fields)), "failed on made-up rows at .*cannot be mul"),
        (ranker_with(lambda s, x: plain(s, x)[:, 0]), r"returned shape \[6\].* here \[6, 2\]"),
        (ranker_with(lambda s, x: plain(s, x).squeeze()), r"returned shape \[2\].* here \[1, 2\]"),
        (ranker_with(lambda s, x: (plain(s, x),)), "returned tuple"),
        (ranker_with(lambda s, x: plain(s, x) / x.masks.sum(2)[:, :2]), "not finite.*may be empty"),
        (ranker_with(lambda s, x: plain(s, x).cumsum(0).flip(0)), "on that row alone"),
        (ranker_with(lambda s, x: nn.functional.dropout(plain(s, x))), "training=self.training"),
        (ranker_with(plain, wide=lambda _: nn.Linear(1, 1).double()), "float64 parameter wide"),
        (
            ranker_with(lambda s, x: s.own[0](plain(s, x)), own=lambda _: [nn.Linear(2, 2)]),
            r"not among its parameters.* \[2, 2\].*nn.ModuleList",
        ),
        (
            ranker_with(lambda s, x: plain(s, x).sigmoid().mul_(2)),
            "failed to train .*modified by an inplace operation",
        ),
        (
            ranker_with(plain, loss=lambda _: nn.functional.binary_cross_entropy),
            "failed to train .*between 0 and 1",
        ),
        (ranker_with(plain, loss=lambda _: lambda z, y: (z - y).sum().item()), "no gradient"),
        (ranker_with(plain, loss=lambda _: lambda z, y: (z.detach() - y) ** 2), "no gradient"),
    ],
)
def test_a_faulty_ranker_is_refused_at_the_start_with_the_cause(model, message):
    with pytest.raises(FreshrankError, match=message):
        new_engine(model)


def test_the_inputs_are_the_same_whether_or_not_rows_share_their_history():
    engine, batch = trained(ranker_with(plain)), random_batch(12)
    batch = batch._replace(views=take(batch.views, np.repeat([0, 1, 2], [5, 4, 3])))
    minibatch = gathered(engine, batch)
    shared = engine.reader.read(minibatch).inputs
    apart = engine.reader.from_columns(list(map(torch.from_numpy, minibatch.columns()))).inputs
    assert (len(shared.histories.members), len(apart.histories.members)) == (3, 12)
    for name in ("dense", "fields", "target", "sequences", "masks", "ages"):
        torch.testing.assert_close(getattr(shared, name), getattr(apart, name))
    assert shared.sequences.shape == (12, 3, HISTORY, 8)
    np.testing.assert_array_equal(shared.masks, batch.views.history != 0)
    np.testing.assert_array_equal(shared.sequences.any(3), shared.masks)
    np.testing.assert_allclose(shared.ages, np.log1p(batch.views.ages_s) / 5 - 1, atol=1e-6)


def stateful(self, inputs):
    hidden = self.norm(self.output(inputs.dense))
    if self.training:
        self.rows = self.rows + len(hidden)  # replaced, not changed in place
        self.peak.copy_(self.peak.maximum(self.gain * hidden.max()))  # with its history
    return self.drop(hidden) * self.frozen + 0.001 * self.rows + self.mask.exp()


Stateful = ranker_with(
    stateful,
    norm=lambda spec: nn.BatchNorm1d(spec.heads),
    drop=lambda _: nn.Dropout(0.3),
    unused=lambda _: nn.Linear(2, 2),
    frozen=lambda spec: nn.Parameter(torch.rand(spec.heads), requires_grad=False),
    flag=lambda _: torch.tensor(True),
    rows=lambda _: torch.tensor(0),
    peak=lambda _: torch.tensor(0.0),
    mask=lambda _: torch.tensor(-torch.inf),
    gain=lambda _: 1.0,
)


def test_buffers_change_once_a_step_and_travel_with_the_weights():
    engine = trained(Stateful, sizes=(20, 1, 30, 7))
    worker = loaded(new_engine(Stateful, seed=1), engine)
    assert (worker.ranker.rows, worker.ranker.norm.num_batches_tracked) == (58, 2)
    assert not engine.adam.dropped.host.any() and not engine.ranker.training
    np.testing.assert_array_equal(logits(worker), logits(engine))
    for name in ("frozen", "unused.weight"):
        first, last = (one.ranker.get_parameter(name) for one in (new_engine(Stateful), engine))
        assert torch.equal(first, last)


@pytest.mark.parametrize("fault", ["gradient", "buffer"])
def test_a_step_that_is_not_finite_changes_neither_weights_nor_buffers(fault):
    engine = trained(Stateful)
    before = {name: one.clone() for name, one in engine.ranker.state_dict().items()}
    given = outcomes(engine, 20)
    if fault == "gradient":
        given.linear[0] = np.nan
    else:
        engine.ranker.gain = np.inf
    engine.learn(gathered(engine, random_batch(20)), given)
    torch.testing.assert_close(engine.ranker.state_dict(), before, rtol=0, atol=0)
    assert engine.adam.dropped.host == 1


def test_the_programs_own_torch_state_is_neither_changed_nor_in_the_way():
    expected, random = logits(trained(Stateful)), torch.manual_seed(5).get_state()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch_threads(3):
            np.testing.assert_array_equal(logits(trained(Stateful)), expected)
            assert torch.get_num_threads() == 3
    assert torch.equal(torch.get_rng_state(), random)


def test_a_subclass_of_a_built_in_ranker_is_put_in_train_mode():
    modes = []

    class Child(Dfn):
        def forward(self, inputs):
            modes.append(self.training)
            return super().forward(inputs)

    engine = new_engine(Child)
    modes.clear()
    step(engine, random_batch(20))
    assert modes == [False, True]


def test_an_overridden_loss_is_the_one_that_trains():
    class ClicksOnly(ranker_with(plain)):
        def loss(self, logits, labels):
            return super().loss(logits, labels)[:, 0]

    first, last = (one.ranker.output.bias for one in (new_engine(ClicksOnly), trained(ClicksOnly)))
    assert (first != last).tolist() == [True, False]


def test_a_ranker_that_replaces_its_weights_memory_still_trains_and_loads():
    def max_norm(self, inputs):
        self.output.weight.data = self.output.weight.data.renorm(2, 0, 1000)
        return plain(self, inputs)

    replacing, expected = ranker_with(max_norm), logits(trained(ranker_with(plain)))
    engine = trained(replacing)
    np.testing.assert_array_equal(logits(engine), expected)
    np.testing.assert_array_equal(logits(loaded(trained(replacing, [5]), engine)), expected)


def test_lazy_layers_and_a_ranker_with_no_parameters_train():
    class Bare(Ranker):
        def forward(self, inputs):
            return inputs.fields.sum(1)[:, : self.spec.heads]

    lazy = ranker_with(lambda s, x: s.own(x.dense), own=lambda spec: nn.LazyLinear(spec.heads))
    for ranker in (Bare, lazy):
        engine, fresh = (one(ranker, feedback={"like": {}}) for one in (trained, new_engine))
        assert (logits(engine) != logits(fresh)).any()
        np.testing.assert_array_equal(logits(loaded(fresh, engine)), logits(engine))


def linear(a, b):
    return lambda spec: nn.Linear(
        *(size(spec.heads) if callable(size) else size for size in (a, b))
    )


def towers(spec):
    return nn.ModuleList(
        nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        for _ in spec.names
    )


def first(self, inputs):
    return inputs.dense[:, :5]


HEAD_SHAPES = {
    "rows": Stateful,
    "towers": ranker_with(
        lambda s, x: torch.cat([tower(first(s, x)) for tower in s.towers], 1), towers=towers
    ),
    "blocks": ranker_with(
        lambda s, x: s.a(first(s, x)).unflatten(1, (-1, 3)).tanh().sum(2),
        a=linear(5, lambda heads: 3 * heads),
    ),
    "interleaved": ranker_with(
        lambda s, x: s.a(first(s, x)).unflatten(1, (3, -1)).tanh().sum(1),
        a=linear(5, lambda heads: 3 * heads),
    ),
}
# A second stage reads every head's first guess, so a new kind is a new input to the others.
STACKED = ranker_with(
    lambda s, x: s.b(s.a(torch.cat([first(s, x), plain(s, x), first(s, x)], 1)).tanh()),
    a=linear(lambda heads: 10 + heads, 6),
    b=linear(6, lambda heads: heads),
)
CROSSED = ranker_with(lambda s, x: s.a(plain(s, x)), a=linear(*[lambda heads: heads] * 2))


@pytest.mark.parametrize(
    "ranker", [*HEAD_SHAPES.values(), STACKED, CROSSED], ids=[*HEAD_SHAPES, "stacked", "crossed"]
)
def test_kinds_come_and_go_and_the_other_heads_keep_what_they_learned(ranker):
    old = trained(ranker, feedback={"like": {}, "share": {}})
    wider = loaded(new_engine(ranker, feedback={"buy": {}, "like": {}, "share": {}}), old)
    np.testing.assert_allclose(logits(wider)[:, [0, 1, 3, 4]], logits(old), atol=1e-5)
    moments = [
        tables.snapshot(one.tables())["network.moments.p_like.values"] for one in (old, wider)
    ]
    assert moments[0].any() and (moments[0] == moments[1]).all()

    new_head = logits(wider)[:, 2]
    step(wider, random_batch(20))
    assert (logits(wider)[:, 2] != new_head).all()
    if ranker in HEAD_SHAPES.values():
        for kinds, kept in [({"share": {}}, [0, 1, 3]), ({}, [0, 1])]:
            fewer = loaded(new_engine(ranker, feedback=kinds), old)
            np.testing.assert_allclose(logits(fewer), logits(old)[:, kept], atol=1e-5)


def layout(ranker, **settings):
    return ranker_layout(load_settings(model=ranker, **settings))


def test_the_layout_changes_with_the_tensors_and_not_with_the_kinds():
    ranker = ranker_with(plain, own=linear(2, 3))
    assert layout(ranker) == layout(ranker, feedback={"like": {}, "share": {}})
    changed = [
        ranker_with(plain, own=linear(3, 2)),
        ranker_with(plain, other=linear(2, 3)),
        ranker_with(plain, own=lambda spec: nn.Linear(2, 3).requires_grad_(False)),
        ranker_with(plain, own=linear(2, 3), count=lambda _: torch.tensor(0)),
    ]
    assert all(layout(other) != layout(ranker) for other in changed)
    assert layout("dfn") == {}


@pytest.mark.parametrize(
    "own", [linear(1, lambda heads: heads**2), lambda spec: spec.names.index("like")]
)
def test_a_ranker_that_cannot_be_divided_among_its_heads_trains_and_is_tied_to_them(own):
    ranker, kinds = ranker_with(plain, own=own), {"like": {}}
    engine = trained(ranker, feedback=kinds)
    np.testing.assert_array_equal(
        logits(loaded(new_engine(ranker, feedback=kinds), engine)), logits(engine)
    )
    assert layout(ranker, feedback=kinds) != layout(ranker, feedback=kinds | {"share": {}})
