"""`run` on a folder that `replay --state` wrote: the replay becomes the deployment's past, once."""

import asyncio
import logging
import shutil
import socket
from contextlib import closing
from pathlib import Path

import numpy as np

from freshrank.config import Settings
from freshrank.core.fingerprint import settings_for
from freshrank.core.joining.partition import stored_progress
from freshrank.core.training import checkpoint
from freshrank.embedded.saved_state import Generation, Saved, read_saved
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.schema.formats import CONTROL
from freshrank.state.items.stats import Items
from freshrank.state.store import Store
from freshrank.streams.admin.seeding import AlreadyLearnedError, Replay, Seeding, read_settled
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S
from freshrank.streams.topics import control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.trainer.checkpoint_store import CheckpointStore

_MAX_AHEAD_MS = 60_000
_log = logging.getLogger(__name__)


async def warm_start(settings: Settings, layout: Layout, folder: Path) -> None:
    """Return once the deployment has this replay, from this process or from one with a copy."""
    saved = read_saved(folder)
    if not saved.generation:
        raise FreshrankError(
            f"no replay into {folder} has finished; run one to its end, or choose another --state"
        )
    if saved.waiting:
        saved = await asyncio.to_thread(_apply_waiting, settings, folder)
    generation = Generation.numbered(folder, saved.generation)
    identity = "-".join([saved.checksum, *saved.logs[-1:]])
    mark = control.Seed(CONTROL.version, 0, identity, by=f"{folder} on {socket.gethostname()}")
    store = CheckpointStore(settings, folder, layout.deployment)
    replay: Replay | None = None
    refusal: AlreadyLearnedError | None = None
    while True:
        try:
            found = (await read_settled(settings)).seed
            if found and found.replay != mark.replay:
                raise _other_replay(found, layout)
            if found and found.done:
                break
            if found and not mark.may_follow(found, settings):
                _log.info("Waiting for the same warm start, from %s.", found.by)
                await asyncio.sleep(RETRY_S)
            elif refusal:
                raise refusal
            else:
                replay = replay or await asyncio.to_thread(_checked, settings, saved, generation)
                await Seeding(settings, layout, store, mark).run(replay)
        except KAFKA_TROUBLE as trouble:
            _log.warning("The warm start goes on after trouble with Kafka: %r", trouble)
            await asyncio.sleep(RETRY_S)
        except AlreadyLearnedError as error:
            if refusal:
                raise
            refusal = error  # unless what it has learned is this replay, a moment ago
    # Kafka has it all now, and a copy that nobody keeps up would outlive the erasure of its users.
    await asyncio.to_thread(shutil.rmtree, generation.folder, ignore_errors=True)


def _apply_waiting(settings: Settings, folder: Path) -> Saved:
    """A `Learner` may be saved with events that it has not applied, and no topic holds those."""
    from freshrank.learner import Learner  # and with it polars, which `run` has no other use for

    with Learner.load(folder, settings) as learner:
        learner.advance()
        learner.shell.save(folder)
    return read_saved(folder)


def _checked(settings: Settings, saved: Saved, generation: Generation) -> Replay:
    """All that can be wrong with the folder is found before anything is written to Kafka."""
    url = str(generation.checkpoint)
    manifest, snapshot = checkpoint.read(url, saved.checksum)
    generation.check_users()
    with closing(Store(generation.users)) as users:
        ahead_ms = stored_progress(users).clock - now_ms()
    if ahead_ms > _MAX_AHEAD_MS + settings.feedback_delay:
        raise FreshrankError(
            f"the replay's log ends {ahead_ms // 60_000:,} minutes from now, and until then busy "
            "partitions would close no window. If its times are local ones, give them their "
            "offset and replay again."
        )
    items = Items(settings_for(manifest.fingerprint, settings))
    tables.load(tables.prefixed("items", items.tables()), snapshot, whole=True)
    stats = list(items.stats(np.flatnonzero(items.tables()["items"].dirty)))
    return Replay(saved, generation, manifest, generation.read_items(), stats)


def _other_replay(found: control.Seed, layout: Layout) -> FreshrankError:
    if found.done:
        return AlreadyLearnedError(layout)
    return FreshrankError(
        f"a warm start from another replay, in {found.by}, has begun and not ended. Start that "
        "process again to finish it, or use another --prefix."
    )
