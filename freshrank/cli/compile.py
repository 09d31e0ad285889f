"""`freshrank compile`."""

from freshrank.cli import options
from freshrank.config import load_settings


def compile(model: options.Model = None, device: options.Device = None) -> None:
    """Compile the kernels ahead of the first `run`."""
    settings = load_settings(model=model, device=device)

    from freshrank.streams.precompile import compile_kernels

    compile_kernels(settings)
    print(f"The kernels for {settings.model} are ready.")
