"""`freshrank scores`."""

from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import print_json, printable
from freshrank.config import load_settings
from freshrank.messages import Ranking

_SHOWN = 5


def scores(
    kafka: options.Kafka = None,
    user: Annotated[str | None, Option(help="Only this user's lists.")] = None,
    follow: Annotated[bool, Option(help="Keep waiting for new lists.")] = True,
    as_json: options.Json = False,
    prefix: options.Prefix = None,
) -> None:
    """Print the lists on the scores topic, one to a line."""
    from freshrank.client import Client

    with (
        suppress(KeyboardInterrupt),
        Client(load_settings(kafka=kafka, prefix=prefix)) as client,
        closing(client.scores(user, follow=follow)) as rankings,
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
    return f"{ranking.user} (model {ranking.model_version}): {', '.join(listed)}"
