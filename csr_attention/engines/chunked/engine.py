"""The `chunked` engine: it needs only dense PyTorch operations, and holds the scores of one block at a time."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ...call.core import Call, Forward, Gradients
from ...call.layouts import empty_rows, working_dtype
from ...call.options import FUNCTIONS
from ...runtime.gpus import runs_kernels
from ..interface import LAST_RESORT, PLAIN_OPTIONS, Estimate
from .block import Block, for_each_block
from .costs import Costs
from .plan import estimate_seconds

SAMPLE_SECONDS = 10e-3
"""The estimate looks at one band of the pattern for each such time that the call would otherwise take."""
MOST_SAMPLES = 8
MARGIN = 1.25
"""Its many short operations suffer most when other processes share the cores, so it must win clearly."""


class Chunked:
    name = "chunked"
    options = PLAIN_OPTIONS
    composite = None

    def refusal(self, call: Call) -> str | None:
        return None

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        if runs_kernels(call.query.device):
            return LAST_RESORT
        samples = int(min(to_beat / SAMPLE_SECONDS, MOST_SAMPLES))
        if samples == 0:
            return Estimate(math.inf, "the call is too small for a plan of chunks to pay")
        return Estimate(MARGIN * estimate_seconds(call.pattern, Costs.of(call), samples))

    def plan_refusal(self, call: Call) -> str | None:
        return None

    def forward(self, call: Call, *, training: bool) -> Forward:
        if call.query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the chunked engine waits for the GPU, so a CUDA graph cannot capture it; "
                "capture a step that gather or tile serves, which csr_attention.explain reports"
            )
        with torch.autocast(call.query.device.type, enabled=False):
            out, stats = _forward(call, is_careful=False)
            if not _are_finite([out]):
                out, stats = _forward(call, is_careful=True)
        rounded = out.to(call.query.dtype)
        return Forward(rounded, stats, [out] if training and rounded is not out else ())

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        (out,) = saved.extras or [saved.out]
        with torch.autocast(call.query.device.type, enabled=False):
            grads = _backward(call, out, saved.stats, grad_out, grad_lse, is_careful=False)
            if not _are_finite(grads.values()):
                grads.clear()
                grads = _backward(call, out, saved.stats, grad_out, grad_lse, is_careful=True)
        return [grads.pop(name).to(like) if name in grads else None for name, like in call.operands.items()]


def _forward(call: Call, *, is_careful: bool) -> tuple[Tensor, Tensor]:
    out = call.query.new_zeros(*call.query.shape[:3], call.value.shape[3], dtype=working_dtype(call.query.dtype))
    stats = out.new_zeros(*out.shape[:3], 2)
    peaks, totals = stats.split(1, dim=3)
    lowest = torch.finfo(out.dtype).min

    def add(block: Block) -> None:
        rows, scores = block.rows, block.scores()
        peak = scores.amax(3, keepdim=True).clamp_(min=peaks[rows] if block.continues else lowest)
        weights = _exp_(scores.sub_(peak))
        total, values = weights.sum(3, keepdim=True), block.values(weights)
        if block.continues:
            earlier = _exp_(peaks[rows] - peak).mul_(totals[rows])
            total.add_(earlier)
            values.addcmul_(earlier, out[rows])
        out[rows] = values.div_(total.clamp(min=1))  # a row's peak adds 1, so only empty rows are clamped
        peaks[rows], totals[rows] = peak, total

    for_each_block(call, add, is_careful=is_careful)
    if (sinks := call.options.get("sink_logits")) is not None:
        peak = torch.where(totals > 0, peaks, lowest).maximum(sinks[:, None, None])
        kept = torch.where(totals > 0, _exp_(peaks - peak).mul_(totals), 0)
        totals.copy_(_exp_(sinks[:, None, None] - peak).add_(kept))
        peaks.copy_(peak)
        out.mul_(kept.div_(totals.clamp(min=1)))
    totals.log_()
    return out, stats


def _backward(
    call: Call, out: Tensor, stats: Tensor, grad_out: Tensor, grad_lse: Tensor | None, *, is_careful: bool
) -> dict[str, Tensor]:
    """The weights stay relative to each row's peak. Dividing the row's gradient by its total instead saves a pass."""
    names = [name for name in call.operands if not (name.startswith("edge_value") and call.shares_edges)]
    grads = {name: _zeros_like(name, call.operands[name], out) for name in names if name not in call.fixed}
    peaks, shares = stats[..., :1], stats[..., 1:].clamp(min=0).neg_().exp_()

    def add(block: Block) -> None:
        rows, scores = block.rows, block.scores(training=True)
        grad = grad_out[rows] * shares[rows]
        delta = (grad * out[rows]).sum(3, keepdim=True)
        if grad_lse is not None:
            delta.sub_(grad_lse[rows][..., None] * shares[rows])
        hidden = scores == -torch.inf if is_careful else None
        weights = _zeroed_(_exp_(scores.sub_(peaks[rows])), hidden)
        grad_scores = block.values_backward(weights, grad, grads).sub_(delta).mul_(weights)
        block.scores_backward(_zeroed_(grad_scores, hidden), grads)

    for_each_block(call, add, is_careful=is_careful)
    if (sinks := call.options.get("sink_logits")) is not None:
        pull = (grad_out * out).sum(3).neg_()
        pull = pull if grad_lse is None else pull.add_(grad_lse)
        weights = _exp_(sinks[:, None] - peaks[..., 0]).mul_(shares[..., 0])
        grads["sink_logits"] = torch.where(weights > 0, weights * pull, 0).sum((0, 2))
    return grads


def _are_finite(results: Iterable[Tensor]) -> bool:
    """Whatever leaks through a hidden cell arrives as NaN, so finite results need no second, careful pass."""
    return bool(torch.stack([result.sum() for result in results]).isfinite().all())


def _exp_(tensor: Tensor) -> Tensor:
    """On the CPU, `exp_` takes three times as long where much is -inf."""
    return tensor.mul_(math.log2(math.e)).exp2_()


def _zeroed_(tensor: Tensor, where: Tensor | None) -> Tensor:
    return tensor if where is None else tensor.masked_fill_(where, 0)


def _zeros_like(name: str, operand: Tensor, out: Tensor) -> Tensor:
    holds_rows = operand.dim() == 4 and not name.startswith(FUNCTIONS)
    return empty_rows(operand, operand.shape, out.dtype).zero_() if holds_rows else out.new_zeros(operand.shape)
