"""What an impression in the journal was shown with: its exposure, and its own features.

A late label must correct the very row that was learned. A first showing with no features, which is
the usual kind, has no note.
"""

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import copy, inlined, routine
from freshrank.schema.events import IMPRESSION
from freshrank.state.users.record import FEATURES, MAX_FEATURES, NOTES, User


@inlined
def keep(user: User, shown: Record, features: Array) -> None:
    """Of a SHOWN step. Past the bound, the oldest notes give up their features."""
    if not (len(features) or shown.shown or shown.since_clicked_s >= 0):
        return
    sizes = user.head[0].sizes
    note = user.notes[sizes[NOTES]]
    note.serial, note.tokens = shown.serial, len(features)
    copy_exposure(shown, note)
    freed = at = 0
    while sizes[FEATURES] - freed + len(features) > MAX_FEATURES:
        freed, user.notes[at].tokens, at = freed + user.notes[at].tokens, 0, at + 1
    _drop_features(user, freed)
    sizes[FEATURES] += copy(features, 0, user.features, sizes[FEATURES], len(features))
    sizes[NOTES] += 1


@routine
def recall(notes: Array, serial: int, step: Record) -> tuple[int, int]:
    """Give the step that impression's exposure. Return where its features start and stop."""
    start = 0
    for note in notes:
        if note.serial == serial:
            copy_exposure(note, step)
            return start, start + note.tokens
        start += note.tokens
    return 0, 0


@inlined
def forget(user: User, leaving: Array) -> None:
    """Drop the notes of these entries, which lead the journal."""
    sizes, count, tokens = user.head[0].sizes, 0, 0
    for entry in leaving:
        is_next = count < sizes[NOTES] and user.notes[count].serial == entry.link
        if is_next and entry.kind == IMPRESSION:
            count, tokens = count + 1, tokens + user.notes[count].tokens
    if count:
        sizes[NOTES] = copy(user.notes, count, user.notes, 0, sizes[NOTES] - count)
        _drop_features(user, tokens)


@inlined
def copy_exposure(source: Record, target: Record) -> None:
    target.shown, target.since_shown_s = source.shown, source.since_shown_s
    target.since_clicked_s = source.since_clicked_s


@inlined
def _drop_features(user: User, count: int) -> None:
    if count:
        sizes = user.head[0].sizes
        sizes[FEATURES] = copy(user.features, count, user.features, 0, sizes[FEATURES] - count)
