import pytest


@pytest.fixture
def save(tmp_path):
    """Write text, byte for byte, or bytes to a file and return its path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
