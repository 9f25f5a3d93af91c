"""The measures that the command line and the benchmark rely on."""

import pytest
import torch

from csr_attention import Pattern, sparse_attention
from csr_attention.diagnostics import measure
from csr_attention.diagnostics.reference import SampledReference


def results_of(qkv, pattern, reference):
    out = sparse_attention(*qkv, pattern, engine="staged")
    return [out.detach(), *torch.autograd.grad(out, qkv, reference.grad_out())]


@pytest.fixture
def problem(device):
    """Grouped heads, padding, repeats, empty rows and more keys than rows."""
    offset = torch.nn.functional.pad(torch.randint(0, 5, (2, 3, 40)).cumsum(2), (1, 0))
    pattern = Pattern(offset, torch.randint(50, (2, 3, int(offset.max()))), 500).to(device)
    shapes = [(2, 6, 40, 8), (2, 2, 500, 8), (2, 2, 500, 4)]
    qkv = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    return qkv, pattern, SampledReference(*qkv, pattern, rows=8)


def test_right_results_have_no_error(problem):
    assert max(problem[2].errors(results_of(*problem)).values()) < 1e-12


@pytest.mark.parametrize(
    ("name", "position", "fault"), [("out", 0, 1.0), ("dq", -1, torch.nan), ("dk", 499, 1.0), ("dv", 499, torch.nan)]
)
def test_one_wrong_element_is_found(problem, name, position, fault):
    results = dict(zip(("out", "dq", "dk", "dv"), results_of(*problem)))
    results[name][1, 1, position, 2] += fault
    assert [key for key, error in problem[2].errors(list(results.values())).items() if error > 0.01] == [name]


def test_the_sample_holds_the_longest_row():
    lengths = torch.ones(1, 2, 5000, dtype=torch.int64)
    lengths[0, 1, 3210] = 9
    offset = torch.nn.functional.pad(lengths.cumsum(2), (1, 0))
    x = torch.randn(1, 2, 5000, 1)
    reference = SampledReference(x, x, x, Pattern(offset, torch.zeros(1, 2, 5008, dtype=torch.int64)), rows=0)
    assert reference.rows.tolist() == [0, 3210, 4999]


def test_peak_bytes_counts_what_is_held_at_once(device):
    def allocate():
        kept = torch.empty(2**18, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty(2**19, dtype=torch.uint8, device=device)
        return kept

    _held_before = allocate()
    assert measure.peak_bytes(allocate, torch.device(device)) == 2**18 + 2**19


def test_the_median_leaves_out_the_warm_up_and_the_arguments(monkeypatch):
    clock, costs = [0.0], iter([50, 1, 9, 2])

    def spend(seconds):
        clock[0] += seconds

    def arguments():
        spend(100)
        return (next(costs),)

    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])
    assert measure.median_ms(spend, torch.device("cpu"), seconds=0, arguments=arguments) == 2000
