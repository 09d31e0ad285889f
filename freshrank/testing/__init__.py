"""The conformance suite that every ranker must pass, the built-in ones included.

It needs no test framework, no broker and no data, and takes some seconds on one core.
"""

import traceback
from typing import Any

from freshrank.testing.checks import CHECKS, Subject

__all__ = ["CHECKS", "Subject", "check_ranker"]


def check_ranker(ranker: type | str, **settings: Any) -> None:
    """Train a ranker on simulated rows, and raise AssertionError if it breaks any promise.

    `ranker` is a subclass of `Ranker`, or any value of the setting `model`. Further settings, such
    as `feedback`, are given as to `Learner`. The error names each check that failed.

    >>> from freshrank.testing import check_ranker
    >>> check_ranker("ftrl", feedback={"like": {}})
    """
    subject, failures = Subject(ranker, **settings), {}
    try:
        subject.new()
    except Exception as error:
        raise AssertionError(f"{subject.name} cannot be built: {error}") from error
    for name, check in CHECKS.items():
        try:
            check(subject)
        except Exception as error:
            failures[name] = error
    if failures:
        lines = [f"{subject.name} failed {len(failures)} of {len(CHECKS)} checks:"]
        for name, failure in failures.items():
            is_verdict = isinstance(failure, AssertionError)
            reason = failure if is_verdict else traceback.format_exception_only(failure)[-1].strip()
            lines.append(f"- {name}: {reason}")
        raise AssertionError("\n".join(lines)) from next(iter(failures.values()))
