"""Each case runs in a new process, where no other test can have loaded a kernel first."""

import gc
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from numba.core.dispatcher import Dispatcher

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training import checkpoint
from freshrank.core.training.gate import Gate
from freshrank.demo.loop import demo_world, in_process, play
from freshrank.demo.simulation import Feed
from freshrank.embedded.inbox import as_events
from freshrank.kernels import jit, tables
from freshrank.messages import Feedback, ItemUpdate
from freshrank.schema.events import CLICK
from freshrank.schema.examples import Examples
from freshrank.schema.queries import FindSimilar, Inspect, Rank, Recommend
from freshrank.streams.precompile import compile_kernels, devices_in_use
from freshrank.streams.topics import wire
from freshrank.streams.topics.versions import Version, VersionReader, encode_version
from tests.driver import small_settings

OFFLINE = "freshrank.inputs.files"  # no role calls its kernels


def kernels():
    return [one for one in gc.get_objects() if issubclass(type(one), Dispatcher)]


def loaded_kernels():
    return {f"{one.py_func}{signature}" for one in kernels() for signature in one.signatures}


def never_run():
    """The roles' kernels that have no code, whether or not the work below reaches them."""
    import freshrank.streams.app  # noqa: F401

    return {
        f"{one.py_func.__module__}.{one.__name__}"
        for one in kernels()
        if one.py_func in jit._kernels
        and not (one.signatures or one.py_func.__module__.startswith(OFFLINE))
    }


def learn_over_the_wire(engine):
    learn, history = engine.learn, engine.settings.history

    def decoded_first(examples):
        messages = wire.encode_examples(wire.Announced(examples, 0, False))
        parts = [wire.decode_examples(raw, history, "examples").examples for raw in messages]
        return learn(Examples.merged(parts))

    engine.learn = decoded_first


def publish(trainer, gate, replica, *, whole):
    gate.judge(trainer.bundle.model, trainer.recent)
    served = trainer.bundle.served_tables()
    rows = tables.snapshot(served, tables.SHIPPED if whole else tables.CHANGED)
    tables.mark_shipped(served, rows)
    gate.serve(rows, whole=whole)
    sent = encode_version(Version(1, None, {}, rows))
    (version,) = VersionReader().read(SimpleNamespace(topic="models", value=raw) for raw in sent)
    tables.load(replica.served_tables(), version.rows, whole=whole)


def do_the_work_of_both_roles(settings, folder):
    with in_process(settings) as service:
        engine, gate, replica = service.engine, Gate(settings), ModelBundle(settings, "cpu")
        scorer, trainer = Scorer(settings, replica, engine.catalogue), engine.trainer
        learn_over_the_wire(engine)
        feed = Feed(demo_world(visitors=60))
        for number, _ in enumerate(play(feed, service, rounds=6)):
            publish(trainer, gate, replica, whole=not number)
            users = feed.visitors[: number + 1]
            item = service.list_as_of(users[0], 0).items[0].item
            waiting = as_events(CLICK, [Feedback(users[0], item, ts=service.now_ms())])
            scorer.rank(users, engine.partition.serving_features(users, waiting))
        engine.update_items([ItemUpdate(item, removed=True)])
        for user in users[0], "a stranger":
            engine.answer(Inspect(user))
            engine.answer(Rank(user, [item, "new", "newer"], {"hour": 3}), explain=True)
            engine.answer(Recommend(user, 30, anchor=item, exclude=["new"]), explain=True)
        engine.answer(FindSimilar(item))
        engine.learn(engine.partition.forget(users))
        engine.save_users()
        url = str(folder / "checkpoint")
        checksum = checkpoint.save(trainer, url)
        checkpoint.restore(trainer, url, checksum)
        trainer.roll_back(checkpoint.load(url, checksum).rows, trainer.tally.learned)
        list(play(feed, service, rounds=2))


@pytest.mark.parametrize("model", ["ftrl", "wide-deep", "dfn"])
def test_no_kernel_is_compiled_after_precompile(model, tmp_path):
    command = [sys.executable, "-m", "tests.streams.test_precompile", model, tmp_path]
    late = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (late.returncode, late.stdout) == (0, ""), late.stderr


@pytest.mark.parametrize(
    ("role", "devices"), [("worker", {"cpu"}), ("trainer", {"cuda"}), ("all", {"cpu", "cuda"})]
)
def test_beside_a_gpu_each_role_precompiles_for_its_devices(monkeypatch, role, devices):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("freshrank.models.engines.devices._try_gpu", lambda: None)
    assert devices_in_use(small_settings(model="dfn", role=role, device="auto")) == devices


def test_lists_are_made_whichever_arm_has_the_made_up_user(monkeypatch):
    ranked, gather = [], Scorer.gather
    monkeypatch.setattr(Scorer, "gather", lambda *given: ranked.extend(given[2]) or gather(*given))
    arms = {"nightly": {"external": True, "share": 1}}
    compile_kernels(small_settings(model="ftrl", learned_retrieval=False, arms=arms))
    assert "user" in ranked


if __name__ == "__main__":
    model = sys.argv[1]
    feedback = {"like": {}, "watch_ms": {"value": True}} if model == "dfn" else {}
    settings = small_settings(model=model, learned_retrieval=model != "ftrl", feedback=feedback)
    compile_kernels(settings)
    ready, missed = loaded_kernels(), never_run() if model == "dfn" else set()
    do_the_work_of_both_roles(settings, Path(sys.argv[2]))
    for kernel in missed | loaded_kernels() - ready:
        print(kernel)
    assert ("torch" in sys.modules) == (model != "ftrl")
