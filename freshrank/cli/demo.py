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
from freshrank.demo.worlds import WORLDS
from freshrank.errors import FreshrankError
from freshrank.messages import ScoredItem

if TYPE_CHECKING:
    from freshrank.demo.loop import DislikeStory, Outcome

_VISITORS = 100
_LINES = 10
_EXAMPLE_ARMS = {
    "linear": {"model": "ftrl", "share": 0.3},
    "chance": {"external": True, "share": 0.2},  # simulated users with no list see random items
    "trial": {"model": "wide-deep"},
}


def demo(
    kafka: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Run the feed against this broker.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help=f"Each has {_VISITORS} visitors.")] = 31,
    world: Annotated[str, Option(help=f"The kind of feed: {', '.join(WORLDS)}.")] = "news",
    serve: Annotated[
        bool | None,
        Option(help="Then serve a dashboard to play in, until Ctrl-C. [default: on a terminal]"),
    ] = None,
    arms: Annotated[
        bool, Option("--arms", help="Compare some example arms with the control.")
    ] = False,
    model: options.Model = None,
    device: options.Device = None,
    seed: options.Seed = None,
    prefix: options.Prefix = None,
) -> None:
    """Watch freshrank learn from a simulated feed. It needs no broker."""
    given = {"kafka": kafka, "model": model, "device": device, "seed": seed, "prefix": prefix}
    settings = load_settings(**given, arms=_EXAMPLE_ARMS if arms else None)
    if world not in WORLDS:
        raise FreshrankError(f"there is no world {world!r}; choose from {', '.join(WORLDS)}")
    if serve and kafka:
        raise FreshrankError(
            "--serve is for the demo without a broker; with --kafka, open the dashboard of a "
            "`freshrank run` process, whose address is in its log"
        )
    if arms and kafka:
        raise FreshrankError(
            "--arms is for the demo without a broker; with --kafka, put [arms] in freshrank.toml"
        )
    if serve is None:
        serve = not kafka and sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    out.print("A simulated feed: made-up users react to the lists that freshrank serves them.")
    out.print("Gain is 0 for random lists, and 1 for an oracle that knows each user's mind.")
    notes.print("(The first run after an install also compiles the kernels.)\n")

    from freshrank.demo import web
    from freshrank.demo.loop import (
        InProcess,
        Outcome,
        demo_world,
        dislike_top_item,
        in_process,
        play,
        yardsticks,
    )
    from freshrank.demo.over_kafka import OverKafka, over_kafka
    from freshrank.demo.simulation import Feed
    from freshrank.web.listening import listen, url_of

    feed = Feed(demo_world(world, _VISITORS), settings.seed)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings)) if serve else None
        service: InProcess | OverKafka
        if kafka:
            service = stack.enter_context(over_kafka(settings, notes.print))
        else:
            service = stack.enter_context(in_process(settings))
        played, done = play(feed, service, rounds), 0
        others = yardsticks(feed.world, settings.seed, rounds)
        out.print(f"{'rounds':>8}  {'click rate':<36}{'dislike rate':<24}gain")
        # The first round stands alone: nothing has been learned, so it shows the rates of chance.
        while group := list(islice(played, -(-rounds // _LINES) if done else 1)):
            own = Outcome.total(group)
            random, oracle = map(Outcome.total, zip(*islice(others, len(group)), strict=True))
            _print_rates(range(done + 1, done + len(group) + 1), own, own.gain(random, oracle))
            done += len(group)
        lists = zip(feed.visitors, service.lists(feed.visitors), strict=True)
        if user := next((user for user, own in lists if own), None):  # not of an external arm
            _print_story(dislike_top_item(service, user))
        if listener and isinstance(service, InProcess):
            out.print(f"\nThe feed goes on. Play a user at {url_of(listener)} (Ctrl-C stops).")
            web.serve(feed, service, listener)


def _print_rates(rounds: range, outcome: "Outcome", gain: float) -> None:
    clicks, dislikes = outcome.clicks / outcome.shown, outcome.dislikes / outcome.shown
    span = f"{rounds[0]}-{rounds[-1]}" if len(rounds) > 1 else str(rounds[0])
    click_bar, dislike_bar = "#" * round(120 * clicks), "#" * round(500 * dislikes)
    out.print(
        f"{span:>8}  {clicks:5.1%} {click_bar:30.29}{dislikes:5.1%} {dislike_bar:17.16}{gain:5.2f}"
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
