"""Kernel arguments go by name, and the compiler holds them to the CUDA source. No GPU is needed."""

from typing import NamedTuple

import pytest
import torch

from csr_attention.engines.fused.gather import engine as gather
from csr_attention.engines.fused.tile.builds import Layout
from csr_attention.engines.fused.tile.sm90 import Wgmma
from csr_attention.engines.fused.variants import Pass, Variant
from csr_attention.pattern.storage.cuda import Csr, check_kernel
from csr_attention.runtime.launch import Kernel
from csr_attention.runtime.structs import Divisor, by_value

needs_nvrtc = pytest.mark.usefixtures("nvrtc")


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings.nvrtc")


def with_fields(fields):
    kernel = check_kernel()
    return Kernel(kernel.source, kernel.name, kernel.defines, [NamedTuple("Csr", [(name, int) for name in fields])])


@needs_nvrtc
def test_a_struct_that_matches_compiles():
    assert with_fields(Csr._fields).compile("sm_80").code.startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.parametrize(
    "fields, message",
    [
        ("rows patterns entries keys", "Csr differs from its class"),
        ("patterns rows entries", "Csr differs from its class"),
        ("patterns rows entries keys more", 'no member "more"'),
    ],
    ids=["swapped", "short", "long"],
)
def test_a_struct_that_differs_does_not(fields, message):
    with pytest.raises(RuntimeError, match=message):
        with_fields(fields.split()).compile("sm_80")


@needs_nvrtc
@pytest.mark.parametrize(
    "kernel, reason",
    [
        (Wgmma().build(Pass.QUERY, Variant(torch.float16, 512, 512), Layout(bands=2)), "too much shared memory"),
        (Wgmma().build(Pass.FORWARD, Variant(torch.float32, 32, 32), Layout()), "16-bit values"),
        (Wgmma().build(Pass.QUERY, Variant(torch.float16, 32, 32, frozenset({"edge_key"})), Layout()), "each entry"),
        (Wgmma().build(Pass.FORWARD, Variant(torch.float16, 32, 32), Layout(pack=3)), "fill a band"),
        (gather.kernel(Pass.FORWARD, Variant(torch.float32, 1024, 32)), "wider rows"),
        (gather.kernel(Pass.FORWARD, Variant(torch.float16, 20, 20)), "whole vectors"),
    ],
)
def test_a_shape_that_a_kernel_cannot_serve_does_not_compile(kernel, reason):
    with pytest.raises(RuntimeError, match=f"static assertion failed.*{reason}"):
        kernel[0].compile("sm_90a")


def test_arguments_follow_the_source_whatever_their_order():
    kernel, csr = check_kernel(), Csr(1, 2, 3, 4)
    arguments = {"reports": 5, "own_columns": 4, "own_offset": 3, "columns": 2, "offset": 1, "csr": csr}
    assert kernel.in_order(arguments) == [csr, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("change", [{"row": 4}, {"csr": (1, 2, 3, 4)}, {"csr": 0}], ids=str)
def test_an_argument_of_another_name_or_kind_is_refused(change):
    arguments = {"csr": Csr(1, 2, 3, 4), "offset": 1, "columns": 2, "own_offset": 3, "own_columns": 4, "reports": 5}
    with pytest.raises(TypeError, match="copy_checked takes"):
        check_kernel().in_order({**arguments, **change})


def test_fields_become_slots():
    tensor = torch.zeros(1)
    slots = by_value(Csr(patterns=tensor, rows=None, entries=True, keys=-5)).view("i8").tolist()
    assert slots == [tensor.data_ptr(), 0, 1, -5, 0, 0, 0, 0]


def test_a_divisor_is_exact_for_every_dividend_near_a_multiple():
    """By the kernels' formula. Its error grows with the dividend, so the last multiples are the hardest."""
    for value in (*range(1, 300), *(2**bits + near for bits in range(9, 31) for near in (-1, 0, 1)), 2**31 - 1):
        (_, shift, fraction), last = Divisor.of(value), (2**32 - 1) // value * value
        dividends = [0, value - 1, value, last - 1, last, 2**32 - 1]
        assert 0 <= fraction < 2**32
        assert [(x + (x * fraction >> 32)) >> shift for x in dividends] == [x // value for x in dividends]
