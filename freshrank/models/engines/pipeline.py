"""Overlaps the host's work with a device's: passes are launched early, and collected late."""

from collections.abc import Callable

from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.reader import Minibatch


class Pipeline:
    """Runs rounds of passes, each followed by work that needs their logits and may take a step.

    That work is put off until the caller comes with the next minibatch, which it has therefore
    gathered while the device was busy. It is done before that minibatch is launched, so no pass
    ever reads stale weights. Gathering must not depend on the work that is put off.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._launched: list[Tensor] = []
        self._put_off: Callable[[Array], None] | None = None

    def launch(self, minibatch: Minibatch, *, to_learn: bool = False) -> None:
        self.finish()
        self._launched.append(self._engine.launch(minibatch, to_learn=to_learn))

    def then(self, work: Callable[[Array], None]) -> None:
        """End the round. `work` will get the logits of all its passes, [rows, outputs]."""
        self.finish()
        self._put_off = work

    def finish(self) -> None:
        """Do the work that was put off, if any."""
        if work := self._put_off:
            launched, self._launched, self._put_off = self._launched, [], None
            work(self._engine.collect(launched))
