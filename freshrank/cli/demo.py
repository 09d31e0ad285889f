"""`freshrank demo`."""

import sys
from contextlib import ExitStack
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from freshrank.cli import options
from freshrank.cli.output import notes, out, printable
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.messages import ScoredItem

if TYPE_CHECKING:
    from freshrank.demo.loop import DislikeStory, Rates

_VISITORS = 100
_LINES = 10


def demo(
    kafka: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Run the feed against this broker.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help=f"Each has {_VISITORS} visitors.")] = 31,
    serve: Annotated[
        bool | None,
        Option(help="Then serve a dashboard to play in, until Ctrl-C. [default: on a terminal]"),
    ] = None,
    model: options.Model = None,
    device: options.Device = None,
    seed: options.Seed = None,
    prefix: options.Prefix = None,
) -> None:
    """Watch freshrank learn from a simulated feed. It needs no broker."""
    settings = load_settings(kafka=kafka, model=model, device=device, seed=seed, prefix=prefix)
    if serve and kafka:
        raise FreshrankError(
            "--serve is for the demo without a broker; with --kafka, open the dashboard of a "
            "`freshrank run` process, whose address is in its log"
        )
    if serve is None:
        serve = not kafka and sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    out.print("A simulated feed: made-up users react to the lists that freshrank serves them.")
    notes.print("(The first run after an install also compiles the kernels.)\n")

    from freshrank.demo import web
    from freshrank.demo.loop import (
        REACTION_MS,
        InProcess,
        Service,
        dislike_top_item,
        in_process,
        play,
    )
    from freshrank.demo.over_kafka import over_kafka
    from freshrank.demo.simulation import Feed
    from freshrank.web.listening import listen, url_of

    feed = Feed(settings.seed, reaction_ms=REACTION_MS)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings)) if serve else None
        service: Service
        if kafka:
            service = stack.enter_context(over_kafka(settings, notes.print))
        else:
            service = stack.enter_context(in_process(settings))
        played, done = play(feed, service, rounds, _VISITORS), 0
        out.print(f"{'rounds':>8}  {'click rate':<36}dislike rate")
        # The first round stands alone: nobody has a list yet, so it shows the rates of chance.
        while group := list(islice(played, -(-rounds // _LINES) if done else 1)):
            _print_rates(done, group)
            done += len(group)
        _print_story(dislike_top_item(service))
        if listener and isinstance(service, InProcess):
            out.print(f"\nThe feed goes on. Play a user at {url_of(listener)} (Ctrl-C stops).")
            web.serve(feed, service, _VISITORS, listener)


def _print_rates(done: int, group: "list[Rates]") -> None:
    shown, clicks, dislikes = map(sum, zip(*group, strict=True))
    span = f"{done + 1}-{done + len(group)}" if len(group) > 1 else str(done + 1)
    click_bar, dislike_bar = "#" * round(100 * clicks / shown), "#" * round(400 * dislikes / shown)
    out.print(
        f"{span:>8}  {clicks / shown:5.1%} {click_bar:30}{dislikes / shown:5.1%} {dislike_bar}"
    )


def _print_story(story: "DislikeStory") -> None:
    out.print(printable(f"{story.before.user} dislikes {story.item}:").join("\n\n"))
    table = Table("before", "score", "after", "score", box=None)
    for before, after in islice(zip_longest(story.before.items, story.after.items), _LINES):
        table.add_row(*_cells(before), *_cells(after))
    out.print(table)


def _cells(scored: ScoredItem | None) -> tuple[str, str]:
    if scored is None:
        return "", ""
    return printable(scored.item) + " (exploring)" * scored.explored, f"{scored.score:.3f}"
