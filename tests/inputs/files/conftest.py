import pytest

from freshrank.inputs.files import frames, log, spill, text, timeline


@pytest.fixture
def save(tmp_path):
    """Write text, byte for byte, or bytes to a file and return its path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def shrink(monkeypatch):
    """From this call on, every file is larger than memory."""

    def shrink(rows=1, memory_bytes=0):
        monkeypatch.setattr(text, "BLOCK_CHARACTERS", 1 + 40 * (rows - 1))
        monkeypatch.setattr(frames, "FRAME_ROWS", rows)
        monkeypatch.setattr(timeline, "STRETCH_EVENTS", rows)
        monkeypatch.setattr(log, "SAMPLING", 1)
        monkeypatch.setattr(timeline, "SAMPLING", 1)
        monkeypatch.setattr(spill, "MEMORY_BYTES", memory_bytes)

    return shrink


@pytest.fixture(params=["whole", "a row at a time"])
def any_size(request, shrink):
    if request.param != "whole":
        shrink(memory_bytes=spill.MEMORY_BYTES)
