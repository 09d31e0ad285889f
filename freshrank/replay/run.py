"""`replay`: a `Learner` learns one log, from nothing or from a state folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from freshrank.config import Settings
from freshrank.embedded.figures import Figures
from freshrank.embedded.log_learning import Observer, check_continues, learn_log
from freshrank.embedded.saved_state import read_saved
from freshrank.inputs.files import Log
from freshrank.learner import Learner
from freshrank.messages import Attributes
from freshrank.state.folder import REPLAYS, claim


def replay(
    settings: Settings,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    observer: Observer | None = None,
) -> Figures:
    """The folder in `settings.state`, if any, stays locked, and changes only at the end."""
    with ExitStack() as stack:
        state = settings.state and stack.enter_context(claim(settings.state, REPLAYS))
        if state is None:  # only the ranker is measured, and nothing is kept to serve from
            settings = settings.model_copy(update={"learned_retrieval": False})
        is_continued = state is not None and read_saved(state).generation
        learner = Learner.load(state, settings) if state and is_continued else Learner(settings)
        stack.enter_context(learner)
        check_continues(learner.shell, log)
        figures = learn_log(learner.shell, log, items, users, on_rows, observer)
        if state:
            learner.shell.save(state)
        return figures
