"""`freshrank status`."""

from freshrank.cli import options
from freshrank.cli.output import counts, figure, print_json, printable, with_attributes
from freshrank.config import load_settings


def status(
    kafka: options.Kafka = None, as_json: options.Json = False, prefix: options.Prefix = None
) -> None:
    """Say what has been learned, skipped and refused, and what is running."""
    from freshrank.cli.experiments import experiment_lines, time_of
    from freshrank.streams.admin.status import read_status

    now = read_status(load_settings(kafka=kafka, prefix=prefix))
    if as_json:
        print_json(now)
        return
    learned, late = now.learned, now.overdue_for_lists
    totals = {name: getattr(learned, name) for name in ("impressions", "clicks", "dislikes")}
    totals |= learned.actions | ({"undos": learned.undos} if learned.undos else {})
    shared = f", {now.trainers} share the work" if now.trainers > 1 else ""
    lines = {
        "learned": ", ".join(f"{count:,} {name}" for name, count in totals.items()),
        "open windows": f"{now.open_impressions:,}",
        "skipped": counts(now.skipped),
        "join rate": f"{figure(now.join_rate, '.1%')} of recent feedback meets its impression",
        "attributes": with_attributes(now.items_with_attributes, now.users_with_attributes),
        "dead letters": f"{now.dead_letters:,}",
        "lag": f"{now.lag:,} records",
        "users": f"{now.users:,}",
        "lists": f"{now.waiting_for_lists:,} users wait for new ones"
        + (f", {late:,} of them overdue (add workers if this lasts)" if late else "")
        + (f"; surfaces: default, {', '.join(now.surfaces)}" if now.surfaces else ""),
        "model": f"{now.model}, version {now.model_version}" if now.model else "none yet",
        "recent log-loss": figure(now.log_loss),
        "relative loss": figure(now.relative_log_loss),
        "trainer": f"running{shared}" if now.live_trainer else "not running",
        "workers": f"running on {now.live_partitions} of {now.partitions} partitions",
    }
    for name, value in lines.items():
        print(f"{name:16}{printable(value)}")
    for kind in learned.by_kind() | dict.fromkeys(now.stopped):
        loss, ratio = figure(now.losses.get(kind)), figure(now.calibration.get(kind), ".2f")
        if kind in now.stopped:
            print(f"{printable(kind):15} none is coming")
        elif kind in now.calibration:
            print(f"{printable(kind):15} loss {loss}, predicted over observed {ratio}")
    if now.served_calibration is not None:
        print(f"{'first place':16}p_click as served over observed {now.served_calibration:.2f}")
    for line in experiment_lines(now):
        print(printable(line))
    notices = {
        f"Re-keying {'has copied' if now.rekeyed else 'is idle, and had copied'} "
        f"{now.copied.get('mapped', 0):,} mapped and {now.copied.get('misplaced', 0):,} misplaced "
        "messages.": now.rekeyed or any(now.copied.values()),
        f"Re-keying waits: {printable(now.rekeying_waits)}.": now.rekeying_waits,
        "Learning is paused; `freshrank resume` goes on.": now.paused,
        "The newest model is clearly worse, and is held back; see `freshrank rollback`.": now.held,
        f"The changed model warms up for {now.warm_up_left:,} more impressions; until then the "
        f"workers serve version {now.model_version}.": now.warm_up_left,
        f"Clicks have suddenly fallen to {now.click_fall or 0:.0%} of their rate; check their "
        "producer, and whether impressions are being sent twice.": now.click_fall is not None,
        f"Feedback comes late, so each impression waits {now.label_wait_ms / 1000:,.0f} s beyond "
        "its window.": now.label_wait_ms,
        f"Updates dropped for not being finite: {now.dropped_updates:,}.": now.dropped_updates,
        f"Times that the click log-loss has drifted up: {now.drifts:,}.": now.drifts,
    }
    for notice, applies in notices.items():
        if applies:
            print(notice)
    for stall in now.stalls:
        print(f"Stalled: {printable(stall)}")
    for misfit in now.misfits:
        print(f"Does not fit: {printable(misfit)}")
    for past in now.notices:
        print(f"{time_of(past.at_ms)}: {printable(past.text)}")
