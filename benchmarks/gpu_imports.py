"""Lets `benchmarks.gpu` import the models' options on a machine that lacks pydantic.

They are plain dataclasses, but the package that holds them opens with `Settings`.
"""

import sys
from importlib.util import find_spec, module_from_spec

if find_spec("pydantic_settings") is None:
    sys.modules["freshrank.config"] = module_from_spec(find_spec("freshrank.config"))
