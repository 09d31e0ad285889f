"""What keeps a process small, judged by pages and bytes and never by time."""

import json
import os
import platform
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from freshrank.config import load_settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.training import checkpoint
from freshrank.core.training.backlog import MAX_RELEASED, Backlog
from freshrank.core.training.progress import Cursor
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import slices, tables
from freshrank.kernels.columns import Ragged, flatten, gather
from freshrank.schema.examples import Examples
from freshrank.schema.tensor_file import TensorFile
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.stats import Items
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.versions import Version, VersionReader, encode_version
from tests.driver import small_settings

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")


def resident_mb():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def output_of(script, **variables):
    tuning = "MALLOC_", "GLIBC_TUNABLES"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=plain | variables)
    )


def linked_items(settings, count):
    items, keys = Items(settings), np.arange(1, count + 1) * 0x9E3779B97F4A7
    items.observe(keys, np.ones(count, bool), {key: f"é{key % 1000}" for key in keys.tolist()})
    items.pair(keys, np.roll(keys, 1)[:, None])
    return items


def test_native_topics_need_no_polars_and_a_worker_no_river():
    script = "import json, sys, freshrank.streams.app; print(json.dumps([*sys.modules]))"
    assert not {"polars", "river", "scipy.stats"} & set(output_of(script))


def growth_of_a_replica():
    """In MB: as it is built, and with one table's first row. Then that table's size."""
    settings = load_settings(model="ftrl", learned_retrieval=False)
    ModelBundle(small_settings(model="ftrl", learned_retrieval=False), "cpu")  # loads the kernels
    before = resident_mb()
    replica = Replica(settings)
    built = resident_mb() - before

    own = replica.bundle.served_tables()
    name = max(own, key=lambda name: len(own[name].dirty))
    values = own[name].read(np.arange(1)).tobytes()
    rows = {f"{name}.rows": np.int32([5]), f"{name}.values": np.frombuffer(values, np.uint8)}
    sent = encode_version(Version(1, None, replica.bundle.fingerprint, rows))
    before = resident_mb()
    replica.decode(SimpleNamespace(topic="models", value=raw) for raw in sent)
    return [built, resident_mb() - before, own[name].values.nbytes >> 20]


@on_glibc
def test_a_replica_takes_memory_for_a_table_only_as_its_first_rows_arrive():
    # In a new process, since this one's heap holds what other tests have freed.
    script = "from tests.test_memory import growth_of_a_replica as run; print(run())"
    built, loaded, size = output_of(script, PYTHONPATH=str(Path(__file__).parents[1]))
    assert built < 40  # of about 400
    assert loaded == pytest.approx(size, rel=0.25)


def test_coclicks_lie_side_by_side_however_their_slots_are_spread():
    settings = load_settings()
    trained, served = linked_items(settings, 500), Items(settings)
    tables.load(served.tables(), tables.snapshot(trained.tables()), whole=True)
    slots = np.flatnonzero(trained.neighbours.dirty)
    assert len(slots) == 500
    assert np.ptp(slots) > settings.max_items / 2
    for items in trained, served:
        assert np.flatnonzero(items.neighbours.lists["key"][:1000, 0]).tolist() == [*range(1, 501)]
    assert served.neighbours.read(slots).tobytes() == trained.neighbours.read(slots).tobytes()

    served.neighbours.clear(slots[:1])
    served.neighbours.write(slots[:1], trained.neighbours.read(slots[1:2]))
    assert served.neighbours.places.max() == 500  # so there are never more places than slots


@pytest.mark.parametrize("count", [0, 1, 2, 300])
def test_a_sliced_snapshot_makes_the_same_file(count, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 700)  # less than a row of co-clicks
    own = linked_items(small_settings(), count).tables()
    file = TensorFile(slices.sliced(own))
    assert b"".join(file) == safetensors.numpy.save(tables.snapshot(own))
    assert file.size == len(b"".join(file))


def test_gathered_columns_have_the_bytes_of_their_copy():
    def columns(rows):
        wide, ragged = (
            np.arange(3.0 * rows).reshape(rows, 3),
            Ragged.of([[1] * n for n in range(rows)]),
        )
        return namedtuple("Columns", "wide ragged empty")(wide, ragged, wide[:, :0])

    parts = [(columns(4), np.array([3, 1])), (columns(0), np.arange(0)), (columns(2), np.arange(2))]
    whole = flatten(gather(parts), "all")
    assert b"".join(TensorFile(slices.gathered(parts, "all"))) == safetensors.numpy.save(whole)
    np.testing.assert_equal(slices.copied(slices.gathered(parts, "all")), whole)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_snapshot_is_sent_without_a_copy_and_read_with_two():
    table = tables.ArrayTable((1 << 16, 64), np.float32)
    table.values[:, 0], table.dirty[:] = np.arange(1 << 16), tables.SHIPPED
    version, size = Version(1, None, {}, {}, tables={"table": table}), table.values.nbytes
    sent, peak = peak_bytes(lambda: encode_version(version))
    assert peak < 0.4 * size
    records = [SimpleNamespace(topic="models", value=raw) for raw in sent]
    (received,), peak = peak_bytes(lambda: list(VersionReader().read(records)))
    assert peak < 2.2 * size
    np.testing.assert_equal(received.rows, tables.snapshot({"table": table}))


def test_a_checkpoint_is_never_held_whole(tmp_path):
    trainer = Trainer(small_settings(model="ftrl", wide={"rows": 1 << 20}), Catalogue(1))
    checkpoint.save(trainer, str(tmp_path / "empty"))
    for table in trainer.state()[0].values():
        table.dirty[:] = tables.SHIPPED if len(table.dirty) == 1 << 20 else table.dirty
    _, peak = peak_bytes(lambda: checkpoint.save(trainer, str(tmp_path / "full")))
    assert peak < 0.7 * (tmp_path / "full").stat().st_size  # only the rows' numbers are


@pytest.mark.parametrize(("partitions", "steps"), [(1, 20_000), (8, 6144), (64, 4096)])
def test_the_more_partitions_the_less_the_trainer_reads_ahead_in_each(partitions, steps):
    backlog, none = Backlog([Cursor()] * partitions, settle_s=2), Examples.none(20)
    for offset, (size, is_full) in enumerate([(steps - 1, False), (1, True)]):
        backlog.add(0, offset, none._replace(steps=np.zeros(size, none.steps.dtype)), 0, False, 0)
        assert backlog.is_full(0) == is_full
    assert partitions * steps > MAX_RELEASED


_JOBS_ON_THREADS = """
import threading
from freshrank.runtime import allocator

def resident():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024

def job(done):
    kept.append([b"x" * 50_000 + bytes(n) for n in range(400)][-1])  # 20 MB, and a pin on top
    done.set()
    end.wait()

allocator.share_one_heap()
kept, end, before = [], threading.Event(), resident()
for _ in range(4):
    threading.Thread(target=job, args=[done := threading.Event()]).start()
    done.wait()
held = resident() - before
allocator.trim()
print([held, resident() - before])
end.set()
"""


@on_glibc
def test_threads_reuse_what_others_have_freed_and_a_trim_returns_it():
    held, trimmed = output_of(_JOBS_ON_THREADS)
    assert trimmed < 5 < held < 30
    assert output_of(_JOBS_ON_THREADS, MALLOC_ARENA_MAX="8")[0] > 60  # the user's choice stands
