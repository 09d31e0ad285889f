"""`freshrank replay`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import print_json, printable
from freshrank.config import Settings, load_settings
from freshrank.config.reading import settings_file
from freshrank.errors import FreshrankError

if TYPE_CHECKING:
    from freshrank.embedded.figures import Figures
    from freshrank.inputs.files import Log

_ROWS_PER_WRITE = 1 << 18


def replay(
    log: options.Log,
    items: options.Items = None,
    users: options.Users = None,
    context: options.Context = None,
    file_format: options.Format = None,
    column: options.Column = None,
    types: options.Type = None,
    header: options.Header = None,
    model: options.Model = None,
    window: options.Window = None,
    feedback_delay: options.FeedbackDelay = None,
    device: options.Device = None,
    seed: options.Seed = None,
    predictions: Annotated[
        Path | None, Option(metavar="OUT.csv", help="Write each row's prediction, in order.")
    ] = None,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep what is learned, for a later replay or `run`."),
    ] = None,
    compare: Annotated[
        bool,
        Option("--compare", help="Also run the other models, popularity, River and stale copies."),
    ] = False,
    baseline: options.Baseline = None,
    report: Annotated[
        Path | None, Option(metavar="OUT.html", help="Write the conclusion, tables and curves.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Learn from a log, with no broker, predicting each row before learning it."""
    from freshrank.cli.replay_output import print_comparison, print_conclusion, print_figures
    from freshrank.cli.replaying import Replaying
    from freshrank.inputs.files import read_files
    from freshrank.replay.comparison.conclusion import conclusion
    from freshrank.replay.comparison.contenders import NIGHTLY, RIVALS
    from freshrank.replay.comparison.contest import run_contest
    from freshrank.replay.comparison.logged_scores import baseline_number
    from freshrank.replay.comparison.results import judge
    from freshrank.replay.run import replay as run_replay

    if compare and state:
        raise FreshrankError(
            "--compare starts every contender from nothing, and --state would give one of them "
            "a head start; leave out one of the two"
        )
    settings = load_settings(
        model=model,
        window=window,
        feedback_delay=feedback_delay,
        device=device,
        seed=seed,
        log=options.log_flags(file_format, column, types, header),
    )
    # The `state` setting is the live deployment's; only the flag makes a replay keep state.
    settings = settings.model_copy(update={"state": state})
    _check_outputs([predictions, report], [log, items, users, settings_file()], state)
    numbers = [] if baseline is None else [baseline_number(baseline)]
    files = read_files(log, items, users, settings, options.split_commas(context), numbers)
    replaying = Replaying(log, files, delay_was_given=bool(feedback_delay))
    comparison, rivals = None, RIVALS if compare else [NIGHTLY] if numbers else []
    with replaying.progress() as advance:
        if rivals or report:
            result, outcome = run_contest(settings, *files, advance, only=rivals, baseline=baseline)
            comparison = judge(outcome, settings.seed)
        else:
            result = run_replay(settings, *files, advance)
    replaying.warn_of(result.misfits)
    if predictions:
        _write_predictions(result, predictions)
    if report and comparison:
        from freshrank.replay.comparison.report import render

        facts = _facts(settings, files.log, items, users)
        report.write_text(render(comparison, printable(log.name), facts), encoding="utf-8")
    if as_json:
        summary = _summary(settings, result) | {"unused_columns": files.log.unused}
        if comparison:
            said = [" ".join(finding) for finding in conclusion(comparison)]
            summary |= {"comparison": comparison, "conclusion": said}
        print_json(summary)
    elif rivals and comparison:
        print_conclusion(comparison)
        print_figures(settings.model, result)
        print_comparison(comparison)
    else:
        print_figures(settings.model, result)


def _write_predictions(result: "Figures", path: Path) -> None:
    with path.open("wb") as file:
        for start in range(0, result.rows, _ROWS_PER_WRITE):
            rows = result.predictions(slice(start, start + _ROWS_PER_WRITE))
            rows.write_csv(file, include_header=not start)


def _check_outputs(
    outputs: list[Path | None], inputs: list[Path | None], state: Path | None
) -> None:
    """Say so before the replay, not after it."""
    paths = [path for path in outputs if path]
    for number, path in enumerate(paths):
        if any(given and given.exists() and _same_file(path, given) for given in inputs):
            raise FreshrankError(
                f"{path} is an input, and would be overwritten; choose another name"
            )
        if any(_same_file(path, other) for other in paths[:number]):
            raise FreshrankError(f"{path} is named for both outputs; give each its own file")
        target = Path(os.path.realpath(path))
        if state and target.is_relative_to(os.path.realpath(state)):
            raise FreshrankError(f"{path} is inside --state, which replay manages; write elsewhere")
        if path.is_dir() or not target.parent.is_dir():
            raise FreshrankError(f"cannot write {path}: give a file name in a folder that exists")
        if not os.access(path if path.exists() else target.parent, os.W_OK):
            raise FreshrankError(f"cannot write {path}: permission denied; choose another place")


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def _facts(
    settings: Settings, log: "Log", items: Path | None, users: Path | None
) -> dict[str, str]:
    """Files go by name alone: a report gets passed around, and its author's folders need not."""
    facts = {
        "Model": settings.model,
        "Rows": f"{log.counts.shown:,}",
        "Window": str(settings.window),
        "Feedback delay": str(settings.feedback_delay) if log.has_own_feedback else None,
        "Objective": ", ".join(
            f"{weight:g} × {name}" for name, weight in settings.objective.items()
        ),
        "Seed": str(settings.seed),
        "Item attributes": items and items.name,
        "User attributes": users and users.name,
        "Context": ", ".join(sorted({name for context in log.contexts for name in context})),
        "Unused columns": ", ".join(log.unused),
        "State": settings.state and settings.state.absolute().name,
    }
    return {name: printable(value) for name, value in facts.items() if value}


def _summary(settings: Settings, result: "Figures") -> dict[str, object]:
    return {
        "model": settings.model,
        "rows": result.rows,
        "click": asdict(result.click),
        "dislike": asdict(result.dislike),
        "feedback": result.feedback,
        "learned": result.learned,
        "skipped": result.skipped,
        "items_with_attributes": result.items_with_attributes,
        "users_with_attributes": result.users_with_attributes,
        "join_rate": result.join_rate,
        "misfits": result.misfits,
    }
