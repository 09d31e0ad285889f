"""`Learner`: all of freshrank inside a Python program, with no broker."""

import logging
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any, Self

import msgspec

from freshrank.config import Settings, load_settings
from freshrank.config.logs import for_python
from freshrank.config.saving import from_saved, with_changes
from freshrank.core.fingerprint import settings_for
from freshrank.core.fit.findings import gist
from freshrank.core.training import checkpoint
from freshrank.embedded.figures import Figures
from freshrank.embedded.log_learning import check_continues, learn_log
from freshrank.embedded.questions import QuestionCalls
from freshrank.embedded.saved_state import Generation, Saved, read_saved, require_saved
from freshrank.embedded.shell import Embedded
from freshrank.embedded.signals import signals_held
from freshrank.errors import FreshrankError
from freshrank.inputs.doubts import doubts
from freshrank.inputs.files import Source, read_files
from freshrank.messages import Action, Feedback, ItemUpdate, UserUpdate
from freshrank.runtime.status import Status
from freshrank.schema import calls
from freshrank.schema.calls import Message, Time, Topic
from freshrank.schema.declared import Declared
from freshrank.schema.events import BEGINNING
from freshrank.state.folder import REPLAYS, claim

_log = logging.getLogger(__name__)


class Learner(QuestionCalls):
    """freshrank in one object: events or data frames go in, and lists come out.

    It runs what a deployment runs, on a clock that moves only when it is told to. Any setting is a
    keyword, and a section is a dict; what is not given comes from `FRESHRANK_*` and
    `freshrank.toml`. Threads may share a learner, and take turns.

    Impressions and feedback wait until `advance`. Calls about items and users apply at once.

    >>> start = 1_767_225_600_000
    >>> with Learner(model="ftrl", learned_retrieval=False, window="10s") as learner:
    ...     for n in range(200):
    ...         learner.impression(f"user-{n}", ["dull", "good"], ts=start + 1000 * n)
    ...         learner.click(f"user-{n}", "good", ts=start + 1000 * n + 500)
    ...     learner.advance(start + 300_000)
    ...     [scored.item for scored in learner.rank("ann", ["dull", "good"]).items]
    ['good', 'dull']
    """

    _doubts: list[str]  # the gist of each, about the last log

    def __init__(self, settings: Settings | None = None, /, **given: Any) -> None:
        if not isinstance(settings, Settings | None):
            raise FreshrankError(
                'give settings as keywords, as in Learner(model="ftrl") or Learner(**settings); '
                "to open a saved folder, call Learner.load(folder)"
            )
        self._open(with_changes(settings, given) if settings else load_settings(**given))

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], settings: Settings | None = None, /, **changed: Any
    ) -> Self:
        """Open what `save` or `replay --state` wrote, with its settings but for those changed here.

        The folder is only read. Load only one that you trust, since its settings may name classes
        to import.

        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...         learner.save(folder)
        ...     with Learner.load(folder, objective={"click": 1, "dislike": -5}) as loaded:
        ...         loaded.settings.model, loaded.settings.objective
        ('ftrl', {'click': 1.0, 'dislike': -5.0})
        """
        state = Path(folder)
        while True:  # another process may save meanwhile, and delete what is being read
            saved, learner = require_saved(state), cls.__new__(cls)
            own = with_changes(settings or _settings_of(state, saved), changed)
            try:
                learner._open(own, (state, saved))
            except (FreshrankError, OSError):
                if read_saved(state) == saved:
                    raise
            else:
                if read_saved(state) == saved:
                    return learner
                learner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def settings(self) -> Settings:
        """Every setting, as it applies here."""
        return self.shell.settings

    @property
    def clock(self) -> int | None:
        """The stream time in epoch milliseconds, or None before any has passed."""
        return None if self.shell.clock == BEGINNING else self.shell.clock

    def learn(
        self,
        log: Source,
        *,
        items: Source | None = None,
        users: Source | None = None,
        context: str | Sequence[str] = (),
    ) -> Figures:
        """Learn a flat log or an event log, and say how well each row was predicted beforehand.

        `log` and the attributes in `items` and `users` are each a path, or a pandas or polars
        frame. `context` names columns to use beside those called `context.*`. Every window is
        closed at the end. A further log must not begin before this one ends.

        >>> import polars as pl
        >>> rows = [(f"user-{n}", n % 2, 60_000 * n, n % 2) for n in range(400)]
        >>> frame = pl.DataFrame(rows, ["user", "item", "ts", "click"], orient="row")
        >>> with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...     figures = learner.learn(frame)
        >>> figures.learned.clicks, figures.click.auc > 0.9
        (200, True)
        """
        names = [context] if isinstance(context, str) else context
        try:
            read, of_items, of_users = read_files(log, items, users, self.settings, names)
        except FreshrankError as error:
            error.args = (for_python(str(error)),)
            raise
        with self._lock:
            check_continues(self._whole(), read)
            said, self._doubts = self._doubts, []
            self._warn(doubts(read, of_items, of_users), said)
            with self._learning() as shell:
                figures = learn_log(shell, read, of_items, of_users)
            self._warn(figures.misfits, said)
            return figures

    def advance(self, until: Time | None = None) -> None:
        """Apply all events sent so far in the order of their times, and move the clock.

        It moves to `until`, or to the newest event if that is later, and never back. An impression
        is learned once the clock is `window` past it.

        >>> with Learner(model="ftrl", learned_retrieval=False, window="10s") as learner:
        ...     learner.impression("ann", ["a", "b"], ts=0)
        ...     learner.click("ann", "b", ts=2_000)
        ...     for until in (9_000, 10_000):
        ...         learner.advance(until)
        ...         print(learner.status().learned.impressions)
        0
        2
        """
        until_ms = BEGINNING if until is None else calls.epoch_ms(until)
        with self._learning() as shell:
            shell.advance(until_ms)

    def drain(self) -> None:
        """Apply all events, close every window and train on all that waits for a full minibatch."""
        with self._learning() as shell:
            shell.drain()

    def promote(self, arm: str) -> None:
        """Give all users to that arm, which may be `control`. The other arms go on learning.

        >>> arms = {"b": {"objective": {"click": 1, "dislike": -5}, "share": 0.1}}
        >>> with Learner(model="ftrl", learned_retrieval=False, arms=arms) as learner:
        ...     learner.promote("b")
        ...     print({learner.arm(n) for n in range(50)})
        ...     learner.undo_promotion()
        ...     print(sorted({learner.arm(n) for n in range(50)}))
        {'b'}
        ['b', 'control']
        """
        if not isinstance(arm, str):
            raise FreshrankError(f"promote takes the name of an arm, not {arm!r}")
        with self._lock, signals_held():
            self._whole().promote(arm)

    def undo_promotion(self) -> None:
        """Return each user to the arm that the shares give them."""
        with self._lock, signals_held():
            self._whole().promote(None)

    def status(self) -> Status:
        """The live figures, as the dashboard has them. `lag` counts what waits for `advance`."""
        with self._lock:
            return self.shell.status()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write everything to a folder, for `load`, `replay --state` or `run --state`.

        What an earlier save left there is replaced at once, or else stays whole.
        """
        with self._lock, signals_held():
            with self._learning() as shell:  # a failure to write, below, harms nothing
                shell.trainer.flush()
            with claim(Path(folder), REPLAYS) as state:
                shell.save(state)

    def close(self) -> None:
        """Free the memory and delete the temporary folder. What was not saved is gone."""
        with self._lock:
            self._shell = None
            self._clean_up()

    def _open(self, settings: Settings, source: tuple[Path, Saved] | None = None) -> None:
        self._lock = RLock()
        self._broken_by: str | None = None
        self._doubts = []
        scratch = Path(tempfile.mkdtemp(prefix="freshrank-"))
        try:
            users = scratch / "users"
            shell = (
                Embedded.restored(settings, users, *source) if source else Embedded(settings, users)
            )
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._shell = shell
        self._clean_up = weakref.finalize(self, _clean_up, shell, scratch, os.getpid())

    def _warn(self, found: Iterable[str], said: list[str]) -> None:
        """A loop over like frames hears each doubt once."""
        for doubt in found:
            if gist(doubt) not in said + self._doubts:
                _log.warning("%s", for_python(doubt))
            self._doubts.append(gist(doubt))

    def _whole(self) -> Embedded:
        shell = self.shell
        if self._broken_by:
            raise FreshrankError(
                f"{self._broken_by} stopped this Learner in the middle of learning, and events "
                "were lost, so it cannot learn or be saved; make another, or load a saved one"
            )
        return shell

    @contextmanager
    def _learning(self) -> Iterator[Embedded]:
        """A step that is left half done has events in the users' state that the model lacks."""
        with self._lock, signals_held():
            shell = self._whole()
            try:
                yield shell
            except BaseException as error:
                self._broken_by = type(error).__name__
                raise

    def _declared(self, values: object) -> Declared:
        return self.settings.declared

    def _accept(self, topic: Topic, message: Message, encoded: bytes) -> None:
        if isinstance(message, Feedback):
            message = Action(topic.removesuffix("s"), **msgspec.structs.asdict(message))
        with self._lock:
            shell = self._whole()
            if isinstance(message, ItemUpdate):
                shell.update_items([message])
            elif isinstance(message, UserUpdate):
                shell.update_users([message])
            elif message.ts is None:
                shell.inbox.add(msgspec.structs.replace(message, ts=time.time_ns() // 10**6))
            else:
                shell.inbox.add(message)


def _settings_of(state: Path, saved: Saved) -> Settings:
    if saved.settings is not None:
        return from_saved(saved.settings)
    file = Generation.numbered(state, saved.generation).checkpoint  # which tells its sizes
    return settings_for(checkpoint.load(str(file), saved.checksum).fingerprint, load_settings())


def _clean_up(shell: Embedded, scratch: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's folder alone
        shell.close()
        shutil.rmtree(scratch, ignore_errors=True)
