"""What the commands that replay a log show meanwhile: doubts about the files, and progress."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from freshrank.cli.output import progress_bar, warn
from freshrank.inputs.doubts import doubts
from freshrank.inputs.files import Files


class Replaying:
    """Warns of its doubts about the files as it is made, and of nothing twice."""

    def __init__(self, path: Path, files: Files, *, delay_was_given: bool) -> None:
        self._rows, self._said = files.log.counts.shown, list(doubts(*files))
        warn(self._said)
        if delay_was_given and not files.log.has_own_feedback:
            warn([f"--feedback-delay has no effect: the feedback in {path} has its own times."])

    @contextmanager
    def progress(self) -> Iterator[Callable[[int], None]]:
        """Yields the function to call with each number of rows that are done."""
        with progress_bar() as bar:
            yield partial(bar.advance, bar.add_task("Replaying", total=self._rows))

    def warn_of(self, misfits: Iterable[str]) -> None:
        warn(misfit for misfit in misfits if misfit not in self._said)
