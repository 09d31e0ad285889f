"""Reading `freshrank.toml` and the `FRESHRANK_*` variables, and saying what is wrong with them."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from freshrank.config.names import Name, keys_of_entries, likeliest, walk
from freshrank.errors import FreshrankError

FILE = Path("freshrank.toml")
FILE_VARIABLE = "FRESHRANK_CONFIG"  # names another file, as --config does
PREFIX, DELIMITER = "FRESHRANK_", "__"

_REAL_LOGS = "FRESHRANK_DATA"  # read by the tests and the benchmarks
# Kubernetes injects these into every pod, for a Service named freshrank or freshrank-anything.
_SERVICE_LINK = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*|.*_PORT=(tcp|udp|sctp)://.*"
)
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_SEE_THE_LIST = "docs/configuration.md lists those that exist"
_FORMS: dict[Name, str] = {
    ("feedback",): "give each kind a table, as [feedback.like], with value = true in it if it is "
    "a number, and nothing else; weights go under [objective]",
    ("attributes",): 'under [attributes], write title = "text" or emb = "vector"; categories and '
    "numbers need no declaring",
    ("objective",): "under [objective], give each kind of feedback a number, as like = 4",
}
_SURFACE_FORM = "give each surface a table of its own, as [surfaces.shop]"
_RULE_FORMS = {
    "where": "write one condition as text, and join several with AND",
    "max_per": "give each attribute a whole number, as max_per = { author = 2 }",
    "context": 'give each name a text, a number or a list, as context = { page = "shop" }',
}


def settings_file() -> Path:
    return Path(os.environ.get(FILE_VARIABLE) or FILE)


def read_file() -> dict[str, Any]:
    file = settings_file()
    try:
        raw = file.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get(FILE_VARIABLE):
            return {}
        raise FreshrankError(f"cannot read {file.absolute()}: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell saves text
    try:
        return tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise FreshrankError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise FreshrankError(f"{file} is not valid TOML: {error}") from None


class Variables(EnvSettingsSource):
    """The `FRESHRANK_*` variables. One that names no setting is refused, and not passed over."""

    def __init__(self, root: type[BaseSettings]) -> None:
        super().__init__(root, env_prefix=PREFIX, env_nested_delimiter=DELIMITER)
        self.env_vars = {
            name.lower(): value
            for name, value in os.environ.items()
            if name.upper().startswith(PREFIX)
            and name not in (_REAL_LOGS, FILE_VARIABLE)
            and not _SERVICE_LINK.fullmatch(f"{name}={value}")
        }
        known = {setting.name: setting for setting in walk(root)}
        problems = []
        for variable in self.env_vars:
            name = tuple(variable[len(PREFIX) :].split(DELIMITER))
            # Below a section's key there may be a table of the user's own names.
            in_table = any(
                isinstance(above.default, dict) or (depth > 1 and not above.is_section)
                for depth in range(1, len(name))
                if (above := known.get(name[:depth]))
            )
            if name not in known and not in_table:
                meant = likeliest(root, name)
                hint = f"did you mean {variable_for(meant)}?" if meant else _SEE_THE_LIST
                problems.append(f"{variable.upper()} is not a setting; {hint}")
        if problems:
            raise FreshrankError("\n".join(problems))


def variable_for(name: Name) -> str:
    return PREFIX + DELIMITER.join(name).upper()


def explain(root: type, error: ValidationError) -> str:
    """Each problem by its setting's name. The input is left out, since it may be a secret."""
    problems = []
    for problem in error.errors():
        name = tuple(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in _UNKNOWN_KEY:
            reason = f"no such setting; {_suggest(root, name)}"
        elif name[:1] in _FORMS and problem["type"].endswith(("_type", "_parsing")):
            reason = _misplaced(root, name) or _FORMS[name[:1]]
        elif name[:1] in (("lists",), ("surfaces",)) and problem["type"].endswith("_type"):
            name, reason = _rule_form(name, reason)
        problems.append(f"{'.'.join(name)}: {reason}" if name else reason)
    return "; ".join(dict.fromkeys(problems))


def _rule_form(name: Name, reason: str) -> tuple[Name, str]:
    """For a value of the wrong type, the setting that it stands in and how that is written."""
    depth = 2 if name[0] == "lists" else 3
    if len(name) < depth:
        return name, _SURFACE_FORM if name[0] == "surfaces" else reason
    return name[:depth], _RULE_FORMS.get(name[depth - 1], reason)


def _misplaced(root: type, name: Name) -> str | None:
    """In TOML, a key that stands below a table is that table's."""
    if len(name) > 1 and name[-1:] in (setting.name for setting in walk(root)):
        return f"did you mean {name[-1]}, above the first [section]?"
    return None


def _suggest(root: type, wrong: Name) -> str:
    if len(wrong) == 3 and (keys := keys_of_entries(root, wrong[0])):
        form = _FORMS.get(wrong[:1], f"the keys here are {', '.join(keys)}")
        return _misplaced(root, wrong) or form
    meant = likeliest(root, wrong)
    if wrong[:-1] == ("lists",) and (meant is None or meant[:-1] not in ((), ("lists",))):
        return f"[lists] holds only the default surface's rules; {_SURFACE_FORM}"
    if meant is None:
        return _SEE_THE_LIST
    *section, key = meant
    if meant[:-1] == wrong[:-1]:
        return f"did you mean {key}?"
    where = f"under [{'.'.join(section)}]" if section else "above the first [section]"
    return f"did you mean {key}, {where}?"
