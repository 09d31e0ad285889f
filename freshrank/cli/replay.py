"""`freshrank replay`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from freshrank.cli import options
from freshrank.cli.output import counts, figure, out, print_json, progress_bar
from freshrank.config import Settings, load_settings
from freshrank.errors import FreshrankError

if TYPE_CHECKING:
    from freshrank.replay import Replayed


def replay(
    log: options.Log,
    items: options.Items = None,
    users: options.Users = None,
    context: options.Context = None,
    model: options.Model = None,
    window: options.Window = None,
    feedback_delay: options.FeedbackDelay = None,
    device: options.Device = None,
    seed: options.Seed = None,
    predictions: Annotated[
        Path | None, Option(metavar="OUT.csv", help="Write each row's prediction, in order.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="Keep what is learned, for a later replay.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Learn from a log, with no broker, predicting each row before learning it."""
    import polars as pl

    from freshrank.cli.files import read_files
    from freshrank.replay import replay as run_replay

    settings = load_settings(
        model=model, window=window, feedback_delay=feedback_delay, device=device, seed=seed
    )
    # The `state` setting is the live deployment's; only the flag makes a replay keep state.
    settings = settings.model_copy(update={"state": state})
    files = read_files(log, items, users, context)
    if predictions:
        _check_output(predictions, inputs=(log, items, users))
    with progress_bar() as bar:
        task = bar.add_task("Replaying", total=files.log.rows.height)
        result = run_replay(settings, *files, on_rows=lambda count: bar.advance(task, count))
    if predictions:
        pl.DataFrame(result.scores._asdict()).write_csv(predictions)
    if as_json:
        print_json(_summary(settings, result) | {"unused_columns": files.log.unused})
    else:
        _print_table(settings, result)


def _check_output(path: Path, inputs: tuple[Path | None, ...]) -> None:
    """Say so before the replay, not after it."""
    if path.exists() and any(given and path.samefile(given) for given in inputs):
        raise FreshrankError(f"{path} is an input, and would be overwritten; choose another name")
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise FreshrankError(f"cannot write {path}: give a file name in a folder that exists")


def _summary(settings: Settings, result: "Replayed") -> dict[str, object]:
    return {
        "model": settings.model,
        "rows": len(result.scores.score),
        "click": asdict(result.click),
        "dislike": asdict(result.dislike),
        "learned": result.learned,
        "skipped": result.skipped,
    }


def _print_table(settings: Settings, result: "Replayed") -> None:
    rows = len(result.scores.score)
    out.print(f"{settings.model} on {rows:,} rows, each predicted before it was learned")
    table = Table(box=None)
    for heading in ("", "AUC", "per-user AUC", "log-loss", "rate", "mean p", "calibration error"):
        table.add_column(heading, justify="right")
    for name, quality in (("click", result.click), ("dislike", result.dislike)):
        table.add_row(name, *map(figure, asdict(quality).values()))
    out.print(table)
    if any(result.skipped.values()):
        out.print(f"Skipped: {counts(result.skipped)}")
