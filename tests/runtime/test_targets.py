"""What the kernels are compiled for: the GPU itself, an older one that it stands in for, or PTX."""

from types import SimpleNamespace

import pytest
import torch

from csr_attention.runtime import compiler, gpus


@pytest.fixture
def describe(monkeypatch):
    """A GPU of some capability, under an NVRTC that knows none past 9.0."""
    monkeypatch.setattr(compiler, "known_architectures", lambda: [70, 75, 80, 86, 89, 90])

    def found(major, minor, pretended=""):
        properties = SimpleNamespace(
            name="the card", major=major, minor=minor, multi_processor_count=4, L2_cache_size=1
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setenv("CSR_ATTENTION_ARCH", pretended)
        return gpus.describe.__wrapped__(torch.device("cuda", 0))

    return found


@pytest.mark.parametrize(
    "gpu, capability, target",
    [
        ((8, 6), (8, 6), "sm_86"),
        ((9, 0), (9, 0), "sm_90a"),
        ((12, 0), (12, 0), "compute_90"),
        ((9, 0, "75"), (7, 5), "compute_75"),
        ((9, 0, "86"), (8, 6), "compute_86"),
        ((8, 0, "80"), (8, 0), "sm_80"),
    ],
)
def test_the_target(describe, gpu, capability, target):
    assert (describe(*gpu).capability, describe(*gpu).target) == (capability, target)


@pytest.mark.parametrize("name, message", [("sm_80", "must be one of 75, 80, 86"), ("86", "newer than the card")])
def test_an_architecture_that_cannot_be_pretended(describe, name, message):
    with pytest.raises(ValueError, match=f"CSR_ATTENTION_ARCH.*{message}"):
        describe(8, 0, name)
