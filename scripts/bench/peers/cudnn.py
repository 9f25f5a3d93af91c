"""cuDNN's attention through its own Python frontend, which knows causal windows and packed documents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..case import Contestant, by_autograd, node_major
from . import require
from .pytorch import check_half

LIKE = {"dO": "o", "dq": "q", "dk": "k", "dv": "v"}
"""A gradient is laid out like its tensor."""


def frontend(qkv: Sequence[Tensor], left: int | None = None, *, lengths: Tensor | None = None) -> Contestant:
    """Causal attention over `left` earlier keys, or within documents of those lengths."""
    check_half(qkv)
    qkv = node_major(qkv)
    graphs = _Graphs(require("cudnn", "nvidia-cudnn-frontend==1.18.0"), qkv, left, lengths)
    forward = graphs.build("sdpa", ("q", "k", "v"), ("o", "stats"), generate_stats=True)
    totals = {} if lengths is None else dict.fromkeys(("max_total_seq_len_q", "max_total_seq_len_kv"), qkv[0].shape[2])
    backward = graphs.build("sdpa_backward", ("q", "k", "v", "o", "dO", "stats"), ("dq", "dk", "dv"), **totals)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, stats = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
            forward(q, k, v, out, stats)
            ctx.save_for_backward(q, k, v, out, stats)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            *inputs, out, stats = ctx.saved_tensors
            grads = tuple(map(torch.empty_like, inputs))
            backward(*inputs, out, grad.transpose(1, 2).contiguous(), stats, *grads)
            return grads

    return by_autograd(Attention.apply, qkv)


class _Graphs:
    """Describes tensors stored as `[batch, length, heads, dim]`. Packed documents are a batch with ragged offsets."""

    def __init__(self, cudnn: Any, qkv: Sequence[Tensor], left: int | None, lengths: Tensor | None) -> None:
        self.cudnn, self.handle, self.query = cudnn, cudnn.create_handle(), qkv[0]
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        self.batch, heads, self.length, dim = self.query.shape
        kv_heads = qkv[1].shape[1]
        self.widths = {"q": (heads, dim), "k": (kv_heads, dim), "v": (kv_heads, dim), "o": (heads, dim)}
        self.widths["stats"] = heads, 1
        self.options = {"attn_scale": dim**-0.5, "diagonal_band_right_bound": 0}
        self.options |= {} if left is None else {"diagonal_band_left_bound": left + 1}
        self.lengths = None if lengths is None else lengths.to(self.query.device, torch.int64)
        if lengths is not None:
            self.batch, self.length = len(lengths), int(lengths.max())

    def build(self, operation: str, inputs: Sequence[str], outputs: Sequence[str], **options: Any) -> Callable:
        """A function of the input tensors, then the output tensors."""
        types = self.cudnn.data_type
        half = types.BFLOAT16 if self.query.dtype == torch.bfloat16 else types.HALF
        graph = self.cudnn.pygraph(
            io_data_type=half, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=self.handle
        )
        constants, offsets = [], {}

        def constant(values: Tensor) -> Any:
            described = graph.tensor(dim=[len(values), 1, 1, 1], stride=[1, 1, 1, 1], data_type=values.dtype)
            constants.append((described, values))
            return described

        def describe(name: str, tensor: Any = None) -> Any:
            name = LIKE.get(name, name)
            (heads, dim), is_stats = self.widths[name], name == "stats"
            shape, strides = [self.batch, heads, self.length, dim], [heads * self.length * dim, dim, heads * dim, 1]
            if is_stats and self.lengths is None:
                strides[1:3] = self.length, 1
            if tensor is None:
                tensor = graph.tensor(dim=shape, stride=strides)
            else:
                tensor.set_output(True).set_dim(shape).set_stride(strides)
            tensor.set_data_type(types.FLOAT if is_stats else half)
            if self.lengths is not None:
                if name not in offsets:
                    offsets[name] = constant(pad(self.lengths.cumsum(0), (1, 0)) * heads * dim)
                tensor.set_ragged_offset(offsets[name])
            return tensor

        if self.lengths is not None:
            options |= {name: constant(self.lengths.int()) for name in ("seq_len_q", "seq_len_kv")}
            options["use_padding_mask"] = True
        given = {name: describe(name) for name in inputs}
        made = getattr(graph, operation)(name=operation, **given, **self.options, **options)
        described = [*given.values(), *map(describe, outputs, made)]
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
        workspace_bytes = max(graph.get_workspace_size(), 1)

        def execute(*tensors: Tensor) -> None:
            workspace = self.query.new_empty(workspace_bytes, dtype=torch.uint8)
            pointers = {name.get_uid(): t.data_ptr() for name, t in (*zip(described, tensors), *constants)}
            graph.execute(pointers, workspace.data_ptr(), handle=self.handle)

        return execute
