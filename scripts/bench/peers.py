"""The other ways to attend over a pattern. Their masks, indices and layouts are prepared before any timing."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .flex import flex
from .paddle import paddle
from .problem import Contestant, NotApplicable, Problem, by_autograd

LARGEST_SDPA_MASK = {"cuda": 32_768**2, "cpu": 12_000**2}
LARGEST_CPU_MESSAGES = 2**28


def sdpa(problem: Problem, *, backend: SDPBackend) -> Contestant:
    """Dense attention under an additive mask."""
    if problem.num_rows * problem.num_keys > LARGEST_SDPA_MASK[problem.device.type]:
        raise NotApplicable("the dense mask is too large")
    if problem.device.type != ("cpu" if backend == SDPBackend.FLASH_ATTENTION else "cuda"):
        raise NotApplicable(f"it takes no mask on {problem.device.type}")
    if backend == SDPBackend.CUDNN_ATTENTION and problem.layout.dtype.itemsize > 2:
        raise NotApplicable("it needs half precision")
    hidden = problem.dense_mask().logical_not_()
    bias = torch.zeros_like(hidden, dtype=problem.layout.dtype).masked_fill_(hidden, -torch.inf)
    heads, kv_heads = problem.qkv[0].shape[1], problem.qkv[1].shape[1]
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

    return by_autograd(attend, problem.qkv, problem.grad_out)


def pyg(problem: Problem, *, compiled: bool) -> Contestant:
    """Message passing as in PyTorch Geometric's `TransformerConv`."""
    if not problem.layout.node_major:
        raise NotApplicable("the pattern is not a graph")
    if importlib.util.find_spec("torch_geometric") is None:
        raise NotApplicable("it needs `pip install torch-geometric`")
    from torch_geometric.utils import softmax

    attend = _message_passing(problem, lambda scores, rows, count: softmax(scores, rows, num_nodes=count))
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, dynamic=False)
    return by_autograd(attend, problem.qkv, problem.grad_out)


def scatter(problem: Problem) -> Contestant:
    """Gather and scatter in plain torch."""

    def softmax(scores: Tensor, rows: Tensor, count: int) -> Tensor:
        zeros = scores.new_zeros(count, scores.shape[1])
        peak = zeros.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weights = (scores - peak.index_select(0, rows)).exp()
        return weights / zeros.index_add(0, rows, weights).index_select(0, rows)

    return by_autograd(_message_passing(problem, softmax), *_node_major(problem))


def flash(problem: Problem) -> Contestant:
    """PyTorch's variable-length flash attention, which knows only windows and packed sequences."""
    from torch.nn.attention.varlen import varlen_attn

    width, lengths_of = problem.hints.causal_window, problem.hints.causal_lengths
    if width is None and lengths_of is None:
        raise NotApplicable("it serves only windows and packed documents")
    if problem.device.type != "cuda" or problem.layout.dtype.itemsize > 2:
        raise NotApplicable("it needs half precision on CUDA")
    lengths = lengths_of(problem.num_rows) if lengths_of else torch.tensor([problem.num_rows])
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(problem.device, torch.int32)
    longest, window = int(lengths.max()), (width - 1 if width else -1, 0)

    def attend(*qkv: Tensor) -> Tensor:
        query, key, value = (t.squeeze(0).transpose(0, 1) for t in qkv)
        out = varlen_attn(query, key, value, starts, starts, longest, longest, window_size=window)
        assert isinstance(out, Tensor)
        return out.transpose(0, 1)[None]

    return by_autograd(attend, *_node_major(problem))


def _message_passing(problem: Problem, softmax: Callable[[Tensor, Tensor, int], Tensor]) -> Callable[..., Tensor]:
    layout, num_rows = problem.layout, problem.num_rows
    if problem.offset.shape[:2] != (1, 1) or layout.batch > 1 or layout.kv_heads not in (None, layout.heads):
        raise NotApplicable("it needs one pattern, one batch element and ungrouped heads")
    if problem.device.type == "cpu" and problem.entries * layout.dim > LARGEST_CPU_MESSAGES:
        raise NotApplicable("a vector for each entry and head is too large")
    ((rows, columns),) = problem.pairs()
    scale = layout.dim**-0.5

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (t.squeeze(0).transpose(0, 1) for t in (query, key, value))
        weights = softmax((query.index_select(0, rows) * key.index_select(0, columns)).sum(-1) * scale, rows, num_rows)
        messages = value.index_select(0, columns) * weights[..., None].to(value.dtype)
        return torch.zeros_like(query).index_add_(0, rows, messages).transpose(0, 1)[None]

    return attend


def _node_major(problem: Problem) -> tuple[list[Tensor], Tensor]:
    """The inputs and the output's gradient, stored as `[batch, length, heads, dim]`."""
    *qkv, grad_out = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (*problem.qkv, problem.grad_out))
    return qkv, grad_out


PEERS: dict[str, Callable[[Problem], Contestant]] = {
    "paddle": paddle,
    "flex": flex,
    "sdpa-cudnn": partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "sdpa-efficient": partial(sdpa, backend=SDPBackend.EFFICIENT_ATTENTION),
    "pyg": partial(pyg, compiled=False),
    "pyg-compiled": partial(pyg, compiled=True),
    "flash": flash,
    "scatter": scatter,
    "sdpa-cpu": partial(sdpa, backend=SDPBackend.FLASH_ATTENTION),
}
DEFAULT_PEERS = {
    "cuda": ["paddle", "flex", "sdpa-cudnn", "sdpa-efficient", "pyg", "pyg-compiled", "flash"],
    "cpu": ["scatter", "sdpa-cpu"],
}
SPECIALISTS = ("flash",)
"""These cannot take an arbitrary pattern, so they are reported apart from the fastest peer."""
