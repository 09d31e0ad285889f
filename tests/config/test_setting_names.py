"""`freshrank init`, the manual's table, presets, and slips in names."""

import re
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from freshrank.cli import app
from freshrank.config import Settings, load_settings
from freshrank.config.models import DFN_PAPER
from freshrank.config.names import walk
from freshrank.config.reading import FILE, variable_for
from freshrank.config.template import BY_EXAMPLE, EXAMPLES, as_toml, template
from freshrank.config.unirec import PAPER_HISTORY, PAPER_OPTIONS
from freshrank.errors import FreshrankError

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")


def keys_of(table, above=()):
    for key, value in table.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from keys_of(value, (*above, key))


def uncommented(text):
    return re.sub(r"^#(?=[\w\[])", "", text, flags=re.M)


def test_init_writes_a_file_that_changes_nothing_and_never_overwrites():
    defaults = load_settings()
    assert CliRunner().invoke(app, ["init"]).exit_code == 0
    assert FILE.read_text(encoding="utf-8") == template()
    assert load_settings() == defaults

    FILE.write_text("mine")
    assert "already exists" in str(CliRunner().invoke(app, ["init"]).exception)
    assert FILE.read_text() == "mine"


def test_the_template_has_every_key_in_its_section():
    everything = uncommented(template().removesuffix(EXAMPLES)).replace("= ...", "= 0")
    names = {one.name for one in walk(Settings)}
    assert set(keys_of(tomllib.loads(everything))) == names - BY_EXAMPLE
    assert {("window",), ("security", "password"), ("unirec", "size")} < set(
        keys_of(tomllib.loads(everything))
    )


def test_the_templates_values_are_the_defaults():
    defaults = load_settings()
    text = template().removesuffix(EXAMPLES)
    FILE.write_text(re.sub(r"^#(\w+ = [^.])", r"\1", text, flags=re.M), encoding="utf-8")
    assert {"window", "wide"} < load_settings().model_fields_set
    assert load_settings() == defaults


def test_the_templates_examples_declare_feedback_and_an_objective():
    FILE.write_text(template().replace(EXAMPLES, uncommented(EXAMPLES)), encoding="utf-8")
    settings = load_settings()
    assert settings.heads[2:] == (("like", False), ("watch_ms", True))
    assert settings.objective.keys() == {head.name for head in settings.heads}


def test_a_keyword_replaces_the_files_objective_and_adds_to_its_other_sections():
    FILE.write_text("[objective]\nclick = 1\n[wide]\nalpha = 0.5")
    settings = load_settings(objective={"dislike": -1}, wide={"beta": 2})
    assert (settings.objective, settings.wide.alpha) == ({"dislike": -1}, 0.5)


def test_every_setting_has_a_docstring_and_a_row_in_the_manual():
    rows = re.findall(r"^\| `\[?(\w+)\]?` \| (.*?) \|", MANUAL.split("## Presets")[0], re.M)
    assert sorted(name for name, _ in rows) == sorted(Settings.model_fields)
    for (name, *below), default, description, is_section in walk(Settings):
        assert below or description, f"{name} needs a docstring under it, for `freshrank init`"
        if not below and not is_section:
            assert (name, "unset" if default is None else f"`{as_toml(default)}`") in rows


def test_the_manuals_example_loads():
    FILE.write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1])
    assert (load_settings().window, load_settings().wide.alpha) == (120_000, 0.05)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark_and_crlf_loads(encoding):
    FILE.write_bytes("top_k = 3\r\n# größer\r\n".encode(encoding))
    assert load_settings().top_k == 3


def test_a_file_that_cannot_be_read_says_why():
    FILE.write_bytes("# größer".encode("latin-1"))
    with pytest.raises(FreshrankError, match="save it as UTF-8"):
        load_settings()
    FILE.unlink()
    FILE.mkdir()  # what Docker makes of a bind mount whose file is missing
    with pytest.raises(FreshrankError, match=r"freshrank\.toml: Is a directory"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("windw = 1", "windw: no such setting; did you mean window?"),
        ("top-k = 1", "did you mean top_k?"),
        ("[wide]\nalfa = 1", "wide.alfa: no such setting; did you mean alpha?"),
        ("[secruity]\nusername = 1", "did you mean security?"),
        ("[security]\nuser = 1", "did you mean username?"),
        ("[unirec]\nexplore_share = 1", "did you mean explore_share, above the first [section]?"),
        ("mechanism = 1", "did you mean mechanism, under [security]?"),
        ("wide_alpha = 1", "did you mean alpha, under [wide]?"),
        ("zzz = 1", "zzz: no such setting; docs/configuration.md lists"),
        ("[feedbacks.like]", "did you mean feedback?"),
        ("[objectives]\nclick = 1", "did you mean objective?"),
        ("feedback = ['like']", "feedback: give each kind a table, as [feedback.like]"),
        ("[feedback]\nlike = true", "feedback.like: give each kind a table"),
        ("[feedback.watch]\nnumeric = true", "with value = true in it if it is a number"),
        ("[feedback.like]\nweight = 4", "weights go under [objective]"),
        ("[feedback.like]\nvalue = 4", "weights go under [objective]"),
        ("[feedback.like]\nwindow = '5s'", "did you mean window, above the first [section]?"),
        ("[feedback.clicks]", "feedback.clicks is always learned"),
        ("[objective.click]\nweight = 4", "objective.click: under [objective], give each kind"),
        ("[objective]\nmodel = 'ftrl'", "did you mean model, above the first [section]?"),
        ("[objective]\ntop_k = 5", "Move that setting above the first [section]"),
        ("[feedback.like]\n[objective]\nlikes = 4", "Did you mean like?"),
        ("[objective]\nshare = 4", "Declare it as [feedback.share]"),
        ("[log.columns]\nlike = 'fav'", "needs its [feedback.NAME]"),
        ("[log.types]\nfav = 'like'", "needs its [feedback.NAME]"),
    ],
)
def test_an_unknown_key_suggests_the_right_one(text, hint):
    FILE.write_text(text)
    with pytest.raises(FreshrankError, match=re.escape(hint)):
        load_settings()


def test_no_section_lets_an_unknown_key_pass():
    for section in (".".join(one.name) for one in walk(Settings) if one.is_section):
        FILE.write_text(f"[{section}]\nzzz = 1")
        with pytest.raises(FreshrankError, match=f"{section}.zzz: no such setting"):
            load_settings()


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        ("FRESHRANK_WINDW", ("window",)),
        ("FRESHRANK_WIDE_ALPHA", ("wide", "alpha")),
        ("FRESHRANK_TOP__K", ("top_k",)),
        ("FRESHRANK_SECURITY__PASWORD", ("security", "password")),
        ("FRESHRANK_SECRUITY__PASSWORD", ("security", "password")),
    ],
)
def test_a_misspelt_variable_suggests_the_right_one_and_hides_its_value(monkeypatch, wrong, meant):
    monkeypatch.setenv(wrong, "secret")
    with pytest.raises(FreshrankError) as caught:
        load_settings()
    assert str(caught.value) == f"{wrong} is not a setting; did you mean {variable_for(meant)}?"


@pytest.mark.parametrize("service", ["FRESHRANK", "FRESHRANK_WORKER", "FRESHRANK_HTTP"])
def test_the_variables_of_a_kubernetes_service_change_nothing(monkeypatch, service):
    defaults = load_settings()
    for suffix, value in {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP": "80",
        "PORT": "tcp://127.0.0.1:80",
        "PORT_80_TCP": "tcp://127.0.0.1:80",
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_80_TCP_ADDR": "127.0.0.1",
    }.items():
        monkeypatch.setenv(f"{service}_{suffix}", value)
    monkeypatch.setenv("FRESHRANK_DATA", "logs")
    assert load_settings() == defaults
    monkeypatch.setenv("FRESHRANK_PORT", "80")
    with pytest.raises(FreshrankError, match="FRESHRANK_PORT is not a setting"):
        load_settings()


def test_the_paper_preset_gives_each_papers_sizes():
    paper = load_settings(preset="paper", model="dfn")
    assert paper == load_settings(**DFN_PAPER, model="dfn", unirec=PAPER_OPTIONS).model_copy(
        update={"preset": "paper"}
    )
    assert load_settings(preset="paper") == paper
    assert load_settings(preset="paper", model="wide-deep").history == PAPER_HISTORY


def test_explicit_settings_win_over_the_preset_key_by_key(monkeypatch):
    FILE.write_text("history = 20\n[dfn]\nheads = 2")
    monkeypatch.setenv("FRESHRANK_PRESET", "paper")
    monkeypatch.setenv("FRESHRANK_UNIREC__BLOCKS", "1")
    settings = load_settings()
    assert (settings.history, settings.dfn.heads, settings.unirec.blocks) == (20, 2, 1)
    assert (settings.dfn.size, settings.unirec.time_size) == (64, 64)
