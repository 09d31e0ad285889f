"""Lets `benchmarks.gpu` import the models on a machine that has only what they compute with.

Their options are plain dataclasses, but the package that holds them opens with `Settings`. The
layout of words and vectors shares a module with the code that reads them from messages.
"""

import sys
from importlib.util import find_spec, module_from_spec
from unittest.mock import MagicMock

if find_spec("pydantic_settings") is None:
    sys.modules["freshrank.config"] = module_from_spec(find_spec("freshrank.config"))
for library, unused in {"msgspec": "freshrank.messages", "regex": "regex"}.items():
    if find_spec(library) is None:
        sys.modules[unused] = MagicMock()
