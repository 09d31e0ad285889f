"""The file that `freshrank init` writes, made from the settings' own descriptions."""

import json
import textwrap
from collections.abc import Iterator

from freshrank.config import Duration, Settings
from freshrank.config.names import Name, Setting, walk

_HEADING = """\
# freshrank reads this file from the folder that it runs in. Flags and FRESHRANK_* variables
# override it. Each setting stands at its default, and "..." means unset. To change one, remove
# its "#", and that of its [section] if it has one. Durations are like 250ms, 10s, 5m, 1h or 2d."""

# These are tables of the user's own names, so an example says more than their empty default.
BY_EXAMPLE = {("feedback",), ("objective",), ("attributes",)}
EXAMPLES = """
# Kinds of feedback beside clicks and dislikes, each a table; see docs/feedback.md. These two are
# examples. The first happens or not, and its chance is predicted.
#[feedback.like]

# The second is a number, 0 or more, and its mean is predicted.
#[feedback.watch_ms]
#value = true

# What a list is for: `score` is the sum of weight times prediction. Without this table, it weighs
# clicks against dislikes by `dislike_weight`. Changing a weight needs no retraining.
#[objective]
#click = 1
#dislike = -10
#like = 4
#watch_ms = 0.00002

# Attributes that hold text or an embedding, by name; see docs/attributes.md. Any other is a
# category or a number.
#[attributes]
#title = "text"
#emb = "vector"
"""


def template() -> str:
    """Every value is commented out, so that a preset or a later default still applies."""
    settings = [setting for setting in walk(Settings) if setting.name not in BY_EXAMPLE]
    return "\n".join([_HEADING, *_lines(settings, ()), EXAMPLES])


def as_toml(value: object) -> str:
    return json.dumps(str(value) if isinstance(value, Duration) else value, default=str)


def _lines(settings: list[Setting], section: Name) -> Iterator[str]:
    own = [setting for setting in settings if setting.name[:-1] == section]
    for name, default, description, is_section in sorted(own, key=lambda one: one.is_section):
        if description or is_section:
            yield ""
        yield from textwrap.wrap(description, 100, initial_indent="# ", subsequent_indent="# ")
        if is_section:
            # The header alone would switch an optional section on.
            yield f"{'#' if default is None else ''}[{'.'.join(name)}]"
            yield from _lines(settings, name)
        else:
            yield f"#{name[-1]} = {'...' if default is None else as_toml(default)}"
