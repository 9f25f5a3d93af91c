"""A function that is sure to trace as before is not traced again. Any change to what it names must still show."""

import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import leaky_relu

from csr_attention.call.functions import SCORE, trace, tracing

CPU = torch.device("cpu")
SCORES, HEADS = torch.linspace(-2, 2, 4), torch.arange(4)
SHIFT = 1.0


def assert_follows(function):
    """Often enough for it to become known."""
    for _ in range(4):
        traced = trace(function, SCORE, torch.float32, CPU)
        found = traced.evaluate([SCORES, HEADS, HEADS, HEADS, HEADS])
        torch.testing.assert_close(found, function(SCORES, HEADS, HEADS, HEADS, HEADS))
    return traced


def test_a_plain_function_is_not_traced_again_and_keeps_no_tensor(monkeypatch):
    def function_of(gains, shift):
        return lambda s, b, h, i, j: leaky_relu(torch.tanh(s * gains[h] / math.sqrt(5)), 0.1) + shift

    gains = torch.rand(4)
    assert_follows(function_of(gains, torch.rand(())))
    monkeypatch.setattr(tracing, "Recorder", None)
    assert assert_follows(function_of(torch.rand(4), torch.rand((), requires_grad=True))).learnt == (1,)
    reference = weakref.ref(gains)
    del gains
    gc.collect()
    assert reference() is None


def test_new_numbers_globals_defaults_and_tensors_show(monkeypatch):
    def function(s, b, h, i, j, power=2):
        return (s**power + table[h]) / cap + SHIFT if is_on else s

    cap, is_on = 0.0, True
    for table in (torch.rand(4), torch.arange(4), torch.rand(9)):  # noqa: B007
        for cap in (0.0, -0.0, 3, 2.5):  # noqa: B007
            assert_follows(function)
    monkeypatch.setitem(globals(), "SHIFT", 7.0)
    assert_follows(function)
    function.__defaults__ = (3,)
    assert_follows(function)
    is_on = False
    assert_follows(function)


def on_the_host(table, holder):
    def helper():
        return holder.number

    return {
        "derived": lambda s, b, h, i, j: s + (2 * table)[h],
        "element": lambda s, b, h, i, j: s + table[0],
        "number": lambda s, b, h, i, j: s * math.exp(table[0]) + table[h],
        "branch": lambda s, b, h, i, j: s + table[h] if table[0] > 1 else s,
        "builtin": lambda s, b, h, i, j: s * float(table[0]),
        "attribute": lambda s, b, h, i, j: s * holder.number,
        "helper": lambda s, b, h, i, j: s * helper(),
        "setting": lambda s, b, h, i, j: s * (1 + torch.is_grad_enabled()),
    }


@pytest.mark.parametrize("name", on_the_host(None, None))
def test_what_a_function_works_out_on_the_host_is_worked_out_again(name):
    table, holder = torch.rand(4), SimpleNamespace(number=2.0)
    function = on_the_host(table, holder)[name]
    assert_follows(function)
    table.numpy()[:], holder.number = 3, 5.0
    with torch.no_grad():
        assert_follows(function)


def test_tensors_that_were_one_may_part():
    def function(s, b, h, i, j):
        return s * first[h] + second[h]

    first = second = torch.rand(4)
    assert_follows(function)
    second = torch.rand(4)
    assert_follows(function)
