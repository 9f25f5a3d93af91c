"""What a user may have stored: how each object is made, and what is computed from it.

`record.py` runs this with the release, and the tests with today's code, so it uses only what the release has.
"""

import contextlib
import importlib
import math
from pathlib import Path
from types import SimpleNamespace

import torch

import csr_attention
from csr_attention import Pattern, distributed, patterns
from csr_attention.compat import deepspeed, triton, xformers
from csr_attention.compat.deepspeed.bert_sparse_self_attention import TransformersSparseSelfAttention
from csr_attention.nn import SparseMultiheadAttention

ARCHIVE = Path(__file__).parents[1] / "data" / "release_0.1.0.zip"

EDGES = torch.tensor([[5, 2, 0, 7, 2, 1, 4], [3, 0, 1, 3, 6, 0, 3]])
LAYOUT = torch.tensor([[[1, 0], [1, 1]], [[0, 1], [1, 0]]])
BERT = SimpleNamespace(hidden_size=8, num_attention_heads=2)


def numbers(*shape, phase=0):
    return (torch.arange(math.prod(shape), dtype=torch.float64) ** 2 + phase).sin().float().view(shape)


def qkv():
    return [numbers(1, 2, 8, 4, phase=phase) for phase in range(3)]


PATTERNS = {
    "plain": lambda: Pattern(torch.tensor([0, 2, 2, 5]), torch.tensor([3, 0, 1, 1, 2]), 8),
    "window": lambda: patterns.window(8, 2, 1),
    "padded": lambda: patterns.stack_heads([patterns.causal(8), patterns.window(8, 1)]),
    "ordered": lambda: Pattern.from_edge_index(EDGES, 8),
    "padded and ordered": lambda: PATTERNS["padded"]().transpose(),
    "empty": lambda: Pattern.from_dense(torch.zeros(8, 8, dtype=torch.bool)),
}


def use_pattern(pattern):
    q, k, v = qkv()
    out = csr_attention.sparse_attention(q[:, :, : pattern.shape[2]], k, v, pattern)
    columns = pattern.columns.where(pattern.listed, -1)
    order = pattern.order if pattern.order is None or not pattern.is_padded else pattern.order.where(pattern.listed, -1)
    return pattern.shape, pattern.offset, columns, order, out


@contextlib.contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def use_sharded(sharded):
    return distributed.sparse_attention(*qkv(), sharded, is_causal=True), sharded.keys_sent, sharded.shape


class Local(torch.nn.Module):
    """A user's module, with a pattern and with raw indices."""

    def __init__(self):
        super().__init__()
        self.attention, self.pattern = SparseMultiheadAttention(8, 2), patterns.window(8, 2, 1)
        self.register_buffer("offset", self.pattern.offset.clone())
        self.register_buffer("columns", self.pattern.columns.clone())

    def forward(self, x):
        x = self.attention(x, pattern=self.pattern, is_causal=True)[0].unflatten(2, (2, 4)).transpose(1, 2)
        scores = csr_attention.softmax(csr_attention.sddmm(x, x, self.pattern), self.pattern)
        out, lse = csr_attention.sparse_attention(x, x, x, self.offset, self.columns, return_lse=True)
        return csr_attention.spmm(scores, self.pattern, out), lse


def config():
    return deepspeed.BigBirdSparsityConfig(2, 2, different_layout_per_head=True, num_sliding_window_blocks=1)


def conv(*args, **options):
    return importlib.import_module("csr_attention.integrations.pyg").TransformerConv(*args, heads=2, **options)


def use_self_attention(module):
    q, k, v = qkv()
    return module(q, k, v, key_padding_mask=numbers(1, 8)), module.get_ops(2, 8)[0](q, k)


def use_sparse(tensor):
    return tensor.to_dense(), tensor.softmax(-1) @ numbers(*tensor.shape[:-1], 4)


MODULES = {
    "multihead": (Local, lambda m: m(numbers(2, 8, 8))),
    "multihead, other widths": (
        lambda: SparseMultiheadAttention(8, 2, kdim=3, vdim=5, bias=False, dropout=0.5, engine="staged").eval(),
        lambda m: m(numbers(1, 8, 8), numbers(1, 8, 3), numbers(1, 8, 5), patterns.causal(8), need_weights=True),
    ),
    "deepspeed attention": (lambda: deepspeed.SparseSelfAttention(config(), max_seq_length=12), use_self_attention),
    "deepspeed bert": (
        lambda: deepspeed.BertSparseSelfAttention(BERT, config(), max_seq_length=8),
        lambda m: m(numbers(1, 8, 8), numbers(1, 8)),
    ),
    "deepspeed converted layer": (
        lambda: TransformersSparseSelfAttention(BERT, config(), max_seq_length=8),
        lambda m: m(numbers(1, 8, 8), torch.arange(8)[None] < 6),
    ),
    "pyg": (lambda: conv(3, 4), lambda m: m(numbers(8, 3), EDGES)),
    "pyg, edge features": (
        lambda: conv(3, 4, edge_dim=2, beta=True, concat=False, flow="target_to_source", engine="staged"),
        lambda m: m(numbers(8, 3), EDGES, numbers(7, 2), return_attention_weights=True),
    ),
}

OBJECTS = {
    **MODULES,
    **{f"{name} pattern": (make, use_pattern) for name, make in PATTERNS.items()},
    "deepspeed matmul": (lambda: deepspeed.MatMul(LAYOUT, 4, "sdd", trans_b=True), lambda op: op(*qkv()[:2])),
    "deepspeed softmax": (lambda: deepspeed.Softmax(LAYOUT, 4), lambda op: op(numbers(1, 5, 4, 4), 0.5)),
    "triton matmul": (
        lambda: triton.matmul(LAYOUT, 4, "dsd", "cpu", trans_a=True),
        lambda op: op(numbers(1, 5, 4, 4), qkv()[0]),
    ),
    "triton softmax": (lambda: triton.softmax(LAYOUT, 4, "cpu"), lambda op: op(numbers(1, 5, 4, 4), is_causal=True)),
    "xformers blocks": (lambda: xformers.BlockSparseTensor(numbers(1, 5, 4, 4), LAYOUT), use_sparse),
    "xformers csr": (lambda: xformers.SparseCSRTensor.from_dense((numbers(2, 8, 8) + 2).tril()), use_sparse),
    "configs": (
        lambda: [
            getattr(home, f"{kind}SparsityConfig")(2, 2)
            for home in (deepspeed, xformers.sparsity_config)
            for kind in ("Dense", "Fixed", "Variable", "BSLongformer")
        ],
        lambda configs: [each.make_layout(12) for each in configs],
    ),
}
"""Each name's `(make, use)`."""
