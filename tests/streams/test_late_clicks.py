import pytest

from freshrank.config import load_settings
from tests import lagging


def test_a_clicks_topic_five_windows_behind_skips_nothing_and_misleads_no_version(
    deployment, monkeypatch
):
    deployment.common["window"] = "2s"
    deployment.start()
    deployment.wait_for(
        lambda: all(f"{r} ready" in deployment.log() for r in ("Worker", "Trainer"))
    )
    with monkeypatch.context() as patch:
        for name, value in deployment.environment().items():
            patch.setenv(name, value)
        settings = load_settings()

    status, longest_wait_ms, ratios = lagging.run(deployment, settings, per_s=500, rate=0.3)
    assert not any(status.skipped.values())
    assert longest_wait_ms > 3 * settings.window
    assert len(ratios) > 5
    assert ratios == pytest.approx([1] * len(ratios), abs=0.25)
