"""`freshrank evaluate`."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import out, print_json, printable
from freshrank.config import load_settings

_WIDTH = 80


def evaluate(
    log: options.Log,
    top: Annotated[
        int | None,
        Option(
            metavar="K", min=1, max=100, help="The places to judge. [default: 5, or half a slate]"
        ),
    ] = None,
    shuffled: Annotated[
        bool,
        Option("--shuffled", help="Every slate was in uniformly random order; no propensities."),
    ] = False,
    among: Annotated[
        Literal["slate", "catalogue"] | None,
        Option(help="What contenders choose from. [default: as the propensities suggest]"),
    ] = None,
    compare: Annotated[
        bool, Option("--compare", help="Also judge the other contenders of `replay --compare`.")
    ] = False,
    baseline: options.Baseline = None,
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
    as_json: options.Json = False,
) -> None:
    """Estimate what other lists would have got, from a log with propensities."""
    from freshrank.cli.replaying import Replaying
    from freshrank.replay.evaluation import run, words

    settings = load_settings(
        model=model,
        window=window,
        feedback_delay=feedback_delay,
        device=device,
        seed=seed,
        log=options.log_flags(file_format, column, types, header),
    )
    question = run.Question(top, among, shuffled, compare, baseline)
    files, design = run.read_for(
        question, settings, log, items, users, options.split_commas(context)
    )
    replaying = Replaying(log, files, delay_was_given=bool(feedback_delay))
    with replaying.progress() as advance:
        found, _ = run.evaluate(question, settings, files, design, advance)
    replaying.warn_of(found.misfits)
    if as_json:
        print_json({"conclusion": words.conclusion(found)} | asdict(found))
        return
    out.print(printable(words.conclusion(found)), style="bold", width=_WIDTH)
    for lines in words.tables(found, settings.heads):
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        out.print()
        for cells in lines:
            out.print(printable("  ".join(map(str.ljust, cells, widths)).rstrip()), soft_wrap=True)
    out.print("\n" + "\n".join(map(printable, words.remarks(found))), width=_WIDTH)
