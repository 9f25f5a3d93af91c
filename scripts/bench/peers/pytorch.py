"""Attention with torch's own operators, and PyG's softmax."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from ..case import Attend, Contestant, NotApplicable, by_autograd, node_major
from ..problem import Problem
from ..reference import by_rule
from . import require

LARGEST_SDPA_MASK = {"cuda": 32_768**2, "cpu": 12_000**2}
LARGEST_CPU_MESSAGES = 2**28

MASKED_BACKENDS = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-cpu": SDPBackend.FLASH_ATTENTION,
}


def masked(qkv: Sequence[Tensor], dense_mask: Callable[[], Tensor], backend: SDPBackend) -> Contestant:
    """Dense attention under an additive mask."""
    (_, heads, rows, _), (_, kv_heads, keys, _) = qkv[0].shape, qkv[1].shape
    if rows * keys > LARGEST_SDPA_MASK[qkv[0].device.type]:
        raise NotApplicable("the dense mask is too large")
    if backend == SDPBackend.CUDNN_ATTENTION:
        check_half(qkv)
    hidden = dense_mask().logical_not_()
    bias = torch.zeros_like(hidden, dtype=qkv[0].dtype).masked_fill_(hidden, -torch.inf)
    group = heads // kv_heads
    if bias.shape[1] not in (1, kv_heads):
        raise NotApplicable("it needs one mask for all heads, or one for each key head")

    def attend_group(i: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One call for each key head lets its query heads share a mask."""
        key, value = (t[:, i : i + 1].expand(-1, group, -1, -1).contiguous() for t in (key, value))
        mask = bias if bias.shape[1] == 1 else bias[:, i : i + 1]
        return scaled_dot_product_attention(query[:, i * group : (i + 1) * group], key, value, mask)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            if group == 1:
                return scaled_dot_product_attention(query, key, value, bias)
            return torch.cat([attend_group(i, query, key, value) for i in range(kv_heads)], 1)

    return by_autograd(attend, qkv)


def dense(qkv: Sequence[Tensor], *, is_causal: bool = False) -> Contestant:
    """Attention over all keys, or all earlier ones. On a GPU, training runs on cuDNN; decoding is left to torch."""
    on_cudnn, is_grouped = qkv[0].is_cuda and qkv[0].requires_grad, qkv[0].shape[1] != qkv[1].shape[1]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_cudnn else nullcontext():
            return scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=is_grouped)

    return by_autograd(attend, qkv, formula=by_rule(qkv, lambda i, j: (j <= i) | (not is_causal)))


def each_document(qkv: Sequence[Tensor], length: int) -> Contestant:
    """Causal attention within documents of one length, which become a batch."""

    def attend(*qkv: Tensor) -> Tensor:
        query, key, value = (t.squeeze(0).unflatten(1, (-1, length)) for t in qkv)
        return scaled_dot_product_attention(query, key, value, is_causal=True).flatten(1, 2)[None]

    return by_autograd(attend, qkv)


def flash(
    qkv: Sequence[Tensor], left: int = -1, right: int = -1, *, lengths: Tensor | None = None, dropout: float = 0.0
) -> Contestant:
    """torch's own FlashAttention-2, on a window or on causal documents. Only this operator takes all the options."""
    check_half(qkv)
    is_packed = lengths is not None
    starts = None if lengths is None else pad(lengths.cumsum(0), (1, 0)).to(qkv[0].device, torch.int32)
    longest = qkv[0].shape[2] if lengths is None else int(lengths.max())

    def attend(*qkv: Tensor, dropout: float = dropout) -> Tensor:
        views = (t.transpose(1, 2).squeeze(0) if is_packed else t.transpose(1, 2) for t in qkv)
        out = torch.ops.aten._flash_attention_forward(
            *views, starts, starts, longest, longest, dropout, is_packed, False,
            window_size_left=left, window_size_right=right,
        )[0]  # fmt: skip
        return (out[None] if is_packed else out).transpose(1, 2)

    return by_autograd(attend, node_major(qkv), checked=partial(attend, dropout=0.0))


def pyg(problem: Problem, *, compiled: bool) -> Contestant:
    """Message passing as in PyTorch Geometric's `TransformerConv`."""
    softmax = require("torch_geometric.utils", "torch-geometric").softmax
    attend = _message_passing(problem, lambda scores, rows, count: softmax(scores, rows, num_nodes=count))
    return by_autograd(torch.compile(attend, dynamic=False) if compiled else attend, problem.qkv)


def scatter(problem: Problem) -> Contestant:
    """Gather and scatter in plain torch."""

    def softmax(scores: Tensor, rows: Tensor, count: int) -> Tensor:
        zeros = scores.new_zeros(count, scores.shape[1])
        peak = zeros.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weights = (scores - peak.index_select(0, rows)).exp()
        return weights / zeros.index_add(0, rows, weights).index_select(0, rows)

    return by_autograd(_message_passing(problem, softmax), node_major(problem.qkv))


def check_half(qkv: Sequence[Tensor]) -> None:
    if qkv[0].element_size() > 2:
        raise NotApplicable("it needs half precision")


def _message_passing(problem: Problem, softmax: Callable[[Tensor, Tensor, int], Tensor]) -> Attend:
    if problem.offset.shape[:2] != (1, 1) or problem.batch > 1 or problem.kv_heads != problem.heads:
        raise NotApplicable("it needs one pattern, one batch element and ungrouped heads")
    if problem.device.type == "cpu" and problem.columns.numel() * problem.heads * problem.dim > LARGEST_CPU_MESSAGES:
        raise NotApplicable("a vector for each entry and head is too large")
    ((rows, columns),) = problem.pairs()
    scale, num_rows = problem.dim**-0.5, problem.num_rows

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))
        weights = softmax((query.index_select(0, rows) * key.index_select(0, columns)).sum(-1) * scale, rows, num_rows)
        messages = value.index_select(0, columns) * weights[..., None].to(value.dtype)
        return torch.zeros_like(query).index_add_(0, rows, messages).transpose(0, 1)[None]

    return attend
