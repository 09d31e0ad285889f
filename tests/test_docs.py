"""The manual's commands and examples, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from typer.main import get_command

from freshrank.cli import app
from freshrank.localkafka.broker import free_port
from freshrank.messages import DeadLetter, ItemStats, Ranking
from freshrank.runtime.status import Status
from freshrank.schema.decoding import decode_event, decode_item
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.schema.heads import heads_with
from freshrank.state.users.record import REMEMBERED_CLICKS, REMEMBERED_ITEMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", text(name), re.DOTALL)


def test_the_quickstart_and_the_client_example_run(deployment):
    port = free_port()
    environment = deployment.environment()
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    def run(*command):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    offline, live = blocks("quickstart.md", "sh")
    assert "2,000 rows" in run("sh", "-ec", offline)
    assert "story-" in run(sys.executable, "-c", *blocks("quickstart.md", "python"))
    deployment.start(http_port=port)
    printed = run("sh", "-ec", live.replace("8080", str(port)))
    assert "u1 (model" in printed
    assert '"items"' in printed

    (example,) = blocks("events.md", "python")
    assert "story-" in run(sys.executable, "-c", example)


def test_the_example_messages_are_what_the_code_reads_and_writes():
    examples = re.findall(r"^\| `([a-z-]+)` \| `(\{.*\})` \|$", text("events.md"), re.MULTILINE)
    kinds = {"impressions": IMPRESSION, "clicks": CLICK, "dislikes": DISLIKE, "users": PROFILE}
    kinds["actions"], heads = ACTION, heads_with({"like": False, "watch_ms": True})
    written = {"scores": Ranking, "item-stats": ItemStats, "dead-letters": DeadLetter}
    assert {topic for topic, _ in examples} == {*kinds, *written, "items"}
    for topic, example in examples:
        raw = example.encode()
        if topic in kinds:
            message = decode_event(kinds[topic], None, raw)
            assert len(to_events(kinds[topic], [message], [0], [1767225609000], heads).rows)
        elif topic in written:
            assert msgspec.json.encode(msgspec.json.decode(raw, type=written[topic])) == raw
        else:
            assert decode_item(None, raw).item == "a"


def unknown_in(page):
    """The commands and flags that a page's code shows, and that do not exist."""
    group, unknown = get_command(app), []
    shell = re.findall(r"```(?:sh|console)\n(.*?)```", page, re.DOTALL)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page, flags=re.DOTALL))
    lines = "".join(shell).replace("\\\n", " ").splitlines()
    for code in [*lines, *(" ".join(span.split()) for span in spans)]:
        if re.match(rf"({'|'.join(group.commands)}) ", code):  # as in `replay --state`
            code = f"freshrank {code}"
        code = re.sub(r"(^|\s)#.*|(-t|generic) freshrank", "", code)  # a comment, image or Secret
        for name, rest in re.findall(r"(?:^|\s|bin/)freshrank (?=[a-z-])([a-z]*)([^|;&]*)", code):
            if command := group.commands.get(name) if name else group:
                known = {flag for one in command.params for flag in one.opts + one.secondary_opts}
                flags = re.findall(r"--[a-z-]+", rest)
                unknown += [flag for flag in flags if flag not in {*known, "--help"}]
            else:
                unknown.append(name)
    return unknown


@every_page
def test_every_command_and_flag_that_a_page_shows_exists(page):
    assert unknown_in(page.read_text()) == []


def test_a_command_or_flag_that_does_not_exist_is_noticed_in_any_kind_of_code():
    page = """freshrank reads prose. `freshrank stats`, `freshrank --verison`, `replay
--stat` and `freshrank run --state DIR`.
```sh
until freshrank statsu | grep --quiet a; do sleep 1; done  # freshrank waits
docker compose exec trainer freshrank status \\
  --jsno
```"""
    assert unknown_in(page) == ["statsu", "--jsno", "stats", "--verison", "--stat"]


def test_the_docs_say_how_much_a_record_remembers():
    for name in ("events.md", "operations.md"):
        assert re.search(f"{REMEMBERED_ITEMS:,} (shown )?items", text(name))
        assert f"{REMEMBERED_CLICKS:,} clicks" in text(name)


@every_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_every_command_and_status_field_is_documented():
    for name in [*get_command(app).commands, *Status.__struct_fields__]:
        assert re.search(rf"`{name}[` ]", text("cli.md")), name
