"""A step that makes its pattern with `check=False` is one graph, which never waits."""

import pytest
import torch
from compact_samples import is_compact
from compiling import assert_same_step, auto, compile_whole
from steps import waits
from unchecked_samples import SMALL

from csr_attention import attention_weights, patterns, sparse_attention
from csr_attention.pattern.unmeasured import Form, make_when_run

each_builder = pytest.mark.parametrize("sample", SMALL.values(), ids=SMALL)


def leaves_for(sample, device):
    return [
        torch.randn(2, 2, n, 32, device=device, requires_grad=True) for n in (sample.rows, sample.keys, sample.keys)
    ]


@auto
@each_builder
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_new_table_in_each_step(target, sample, backend):
    def attend(query, key, value, table):
        return sparse_attention(query, key, value, sample.build(table))

    compiled, leaves = compile_whole(attend, backend), leaves_for(sample, target.device)
    for _ in range(3):
        assert_same_step(compiled, attend, leaves, table := sample.table(target.device))
    with waits() as found:
        compiled(*leaves, table).sum().backward()
    assert not found


@auto
@each_builder
def test_loops_weights_and_alignment(target, sample):
    sample = sample._replace(keys=sample.rows)

    def attend(query, key, value, table):
        pattern = sample.build(table).without_self_loops().with_self_loops()
        weights = attention_weights(query, key, pattern)
        bias = pattern.align(pattern.unalign(weights)) if sample.builder == "top_k" else weights
        return sparse_attention(query, key, value, pattern, bias=bias)

    compiled, leaves = compile_whole(attend), leaves_for(sample, target.device)
    assert_same_step(compiled, attend, leaves, table := sample.table(target.device))
    with waits() as found:
        compiled(*leaves, table).sum().backward()
    assert not found


@each_builder
def test_new_sizes_compile_nothing(sample):
    builder, heads, _, _, *others = sample

    def attend(query, key, value, table):
        sized = type(sample)(builder, heads, query.shape[2], key.shape[2], *others)
        return sparse_attention(query, key, value, sized.build(table))

    compiled = compile_whole(attend, dynamic=True)
    for rows, keys in ((40, 56), (48, 72), (64, 120)):
        sized = sample._replace(rows=rows, keys=keys)
        assert_same_step(compiled, attend, leaves_for(sized, "cpu"), sized.table())


@each_builder
def test_a_pattern_that_leaves_the_graph_stays_as_it_was_made(device, sample):
    table = sample.table(device)
    pattern, expected = compile_whole(lambda table: sample.build(table))(table), sample.build(table)
    assert not pattern.is_measured and pattern.num_slots == expected.num_slots and pattern.equal(expected)


@each_builder
def test_export(sample):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, table):
            return sparse_attention(query, key, value, sample.build(table))

    leaves = [leaf.detach() for leaf in leaves_for(sample, "cpu")]
    program, table = torch.export.export(Layer(), (*leaves, sample.table())).module(), sample.table()
    torch.testing.assert_close(program(*leaves, table), Layer()(*leaves, table))


def test_the_operator_describes_its_results(device):
    arguments = "keys", [SMALL["top_k"].table(device)], list(Form(37, 50, 9))
    torch.library.opcheck(make_when_run, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.engines("chunked", "gather", "tile")
def test_a_compact_pattern_stays_compact(target):
    pattern = patterns.window(300, 200, device=target.device)
    leaves = [
        torch.randn(1, 2, 300, 32, dtype=target.dtype, device=target.device, requires_grad=True) for _ in range(3)
    ]
    assert_same_step(compile_whole(target.attend), target.attend, leaves, pattern)
    assert is_compact(pattern)
