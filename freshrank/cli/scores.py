"""`freshrank scores`."""

from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import print_json, printable
from freshrank.config import load_settings
from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.errors import FreshrankError
from freshrank.messages import Ranking

_SHOWN = 5


def scores(
    kafka: options.Kafka = None,
    user: Annotated[str | None, Option(help="Only this user's lists.")] = None,
    surface: Annotated[str, Option(help="The surface whose lists to print.")] = DEFAULT_SURFACE,
    default: Annotated[
        bool, Option("--default", help="Print the list for users who have none.")
    ] = False,
    follow: Annotated[bool, Option(help="Keep waiting for new lists.")] = True,
    as_json: options.Json = False,
    prefix: options.Prefix = None,
) -> None:
    """Print the published lists, one to a line."""
    from freshrank.client import Client

    if default and user is not None:
        raise FreshrankError("the default list is for no user; leave out --user or --default")
    with (
        suppress(KeyboardInterrupt),
        Client(load_settings(kafka=kafka, prefix=prefix)) as client,
        closing(
            client.default_scores(surface, follow=follow)
            if default
            else client.scores(user, surface=surface, follow=follow)
        ) as rankings,
    ):
        for ranking in rankings:
            if as_json:
                print_json(ranking)
            else:
                print(printable(_line(ranking)), flush=True)


def _line(ranking: Ranking) -> str:
    listed = [f"{scored.item} {scored.score:.3f}" for scored in ranking.items[:_SHOWN]]
    if len(ranking.items) > _SHOWN:
        listed.append(f"and {len(ranking.items) - _SHOWN} more")
    arm = f"arm {ranking.arm}, " if ranking.arm else ""
    held = "served by your own system" if ranking.external else ", ".join(listed)
    return f"{ranking.user or 'anyone'} ({arm}model {ranking.model_version}): {held}"
