"""docs/python.md, run as it is written."""

import re
from pathlib import Path

import freshrank

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")


def test_the_examples_run_one_after_another():
    examples, names = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    assert len(examples) >= 4
    for example in examples:
        exec(example, names)


def test_the_page_names_all_that_the_package_and_a_learner_offer():
    methods = {name for name in dir(freshrank.Learner) if not name.startswith("_")}
    for name in {*freshrank.__all__, *methods} - {"shell", "settings"}:
        assert re.search(rf"[`.]{name}[`(]", PAGE), name
