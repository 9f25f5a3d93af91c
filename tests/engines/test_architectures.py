"""The records of the generations of GPU. None of this needs one."""

import itertools

import pytest
import torch

from csr_attention.engines.fused.architectures import ARCHITECTURES, of_capability
from csr_attention.engines.fused.tile.builds import LATENT, Layout
from csr_attention.engines.fused.variants import Pass, Variant


@pytest.mark.parametrize(
    "capability, like", [((8, 7), (8, 6)), ((10, 3), (10, 0)), ((12, 1), (12, 0)), ((14, 0), (12, 0))]
)
def test_an_unlisted_gpu_has_the_record_before_it(capability, like):
    assert of_capability(capability) is ARCHITECTURES[like]


def test_what_each_generation_serves():
    def serving(*variant):
        return [capability for capability, each in ARCHITECTURES.items() if each.serves(Variant(*variant))]

    assert serving(torch.bfloat16, 256, 256) == serving(torch.float32, 128, 128) == list(ARCHITECTURES)[1:]
    assert serving(torch.bfloat16, *LATENT) == [(9, 0)]
    assert serving(torch.bfloat16, 264, 64) == serving(torch.float32, 132, 64) == []


@pytest.mark.parametrize("capability", list(ARCHITECTURES)[1:], ids=str)
def test_every_head_fits_the_shared_memory(capability):
    architecture, vectors = ARCHITECTURES[capability], (1, 4, 5, 8, 9, 16, 17, 24, 25, 32)
    options = frozenset(), frozenset({"masks", "bias", "dropout"})
    for dtype, first, second, features in itertools.product((torch.float16, torch.float32), vectors, vectors, options):
        variant = Variant(dtype, first * 16 // dtype.itemsize, second * 16 // dtype.itemsize, features)
        back_end = architecture.back_end(variant)
        for which in Pass:
            for bands in {1, back_end.most_bands(variant)[which == Pass.KEY]}:
                build = back_end.build(which, variant, Layout(bands=bands))
                assert build.workers > 0 and build.kernel.shared_bytes <= architecture.shared_bytes, variant


@pytest.mark.parametrize("capability", [(8, 0), (8, 6)], ids=str)
def test_the_key_pass_holds_usual_heads_in_registers(capability):
    variant = Variant(torch.bfloat16, 128, 128)
    build = ARCHITECTURES[capability].back_end(variant).build(Pass.KEY, variant, Layout())
    defines = build.kernel.defines
    assert (defines["HELD_IN_REGISTERS"], build.workers) == (2, 2) and defines["SENDERS"] > 1
