"""Runs contenders in turn, several times, and prints their medians, spread and ratios."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

Rates = dict[str, list[float]]


def per_cpu_second(count: int, work: Callable[[], object]) -> float:
    """Every thread of this process counts."""
    started = time.process_time()
    work()
    return count / (time.process_time() - started)


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Rates:
    """Each contender returns its own rate. Taking turns spreads the machine's moods over all."""
    rates: Rates = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, run in contenders.items():
            rates[name].append(run())
            print(f"round {number} of {rounds}: {name} {rates[name][-1]:,.0f}", file=sys.stderr)
    return rates


def print_table(unit: str, rates: Rates, *peers: str) -> None:
    """In Markdown, with a column of ratios for each of the `peers`."""
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [
        [name, f"{medians[name]:,.0f}", f"{min(own):,.0f} to {max(own):,.0f}"]
        + [f"{medians[name] / medians[peer]:.2f}" for peer in peers]
        for name, own in rates.items()
    ]
    print_rows(["", unit, "Range", *(f"Against {peer}" for peer in peers)], rows)


def print_rows(header: list[str], rows: list[list[str]]) -> None:
    print(
        "", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n"
    )
    sys.stdout.flush()
