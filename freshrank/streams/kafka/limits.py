"""The largest record that freshrank writes, and the command that lets a topic take it."""

import shlex
from collections.abc import Mapping

# The largest record batch on `examples`, `models`, the changelog and `control`.
MAX_INTERNAL_BYTES = 8 * 1024 * 1024


def alter_command(topic: str, configs: Mapping[str, object]) -> str:
    """What an operator would run to give a topic these settings."""
    values = {key: f"[{value}]" if "," in str(value) else value for key, value in configs.items()}
    return (
        f"kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {topic} --add-config "
        + shlex.quote(",".join(f"{key}={value}" for key, value in values.items()))
    )
