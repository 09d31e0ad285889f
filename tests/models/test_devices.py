"""The GPU here is simulated: torch is made to see one, and to answer as CUDA does."""

import pytest
import torch

from freshrank.errors import FreshrankError
from freshrank.models.engines import devices
from freshrank.models.engines.devices import resolve_device

TOO_OLD = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpu(monkeypatch):
    """The errors that its first use raises."""
    errors, ones = [], torch.ones

    def on_the_gpu(*shape, device):
        assert device == "cuda"
        if errors:
            raise errors.pop()
        return ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch, "ones", on_the_gpu)
    devices._try_gpu.cache_clear()
    yield errors
    devices._try_gpu.cache_clear()


def test_a_gpu_that_works_is_taken(gpu):
    assert [resolve_device(name).type for name in ("auto", "cuda", "cpu")] == ["cuda"] * 2 + ["cpu"]


def test_one_that_torch_cannot_run_on_is_passed_over_by_auto_and_explained(gpu, caplog):
    gpu.append(torch.AcceleratorError(f"{TOO_OLD}\nFor debugging consider..."))
    assert [resolve_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count(TOO_OLD) == 1
    with pytest.raises(FreshrankError, match=rf"sm_75 sm_90, cannot run on this GPU \({TOO_OLD}\)"):
        resolve_device("cuda")


@pytest.mark.parametrize(("built", "reason"), [(True, "finds no GPU"), (False, "without CUDA")])
def test_without_one_cuda_says_what_is_missing(monkeypatch, built, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(FreshrankError, match=reason):
        resolve_device("cuda")
