"""The mask function that transformers calls, and what it hands the layers in place of a `[B, 1, M, N]` mask."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...runtime.private import no_torch_function, unobserved, wrapper_tensor
from .packing import MARKS, with_documents
from .reach import MaskFunction, reach_of
from .rule import MaskRule
from .sight import Sight, without_waiting


class Mask:
    """Carries a `MaskRule` through a compiled model, in the guise of a boolean mask."""

    dtype: Any = torch.bool
    ndim: Any = 4

    def __init__(self, rule: MaskRule, marks: dict[str, Any], step: Sight | None) -> None:
        self.rule = rule
        self.marks = marks  # the model's own arguments that tell where documents begin
        self.step = step  # for one query on a static cache: all layers share it, and no graph depends on its place

    @property
    def shape(self) -> Any:
        return torch.Size((self.rule.batch, 1, self.rule.num_queries, self.rule.num_keys))

    def dim(self) -> int:
        return self.ndim

    def packed_rule(self) -> MaskRule:
        """With the documents that are known before any layer runs."""
        if torch.compiler.is_compiling() or self.rule.num_queries == 1:  # a decoded token must not wait
            return with_documents(self.rule, self.marks)
        with unobserved():
            return with_documents(self.rule.settled(), self.marks)

    def __getitem__(self, index: Any) -> Any:
        if not _drops_heads(index):
            raise _refusal("indexing")
        return self.packed_rule().dense()


class RuleTensor(Tensor):
    """Carries a `Mask` through an eager model, as a tensor with no storage.

    transformers passes 4-D tensors along untouched. A model that computes with this one instead gets an error.
    """

    mask: Mask
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: type["RuleTensor"], mask: Mask, device: torch.device | str) -> "RuleTensor":
        tensor = wrapper_tensor(cls, mask.shape, torch.bool, torch.device(device))
        tensor.mask = mask
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        aten, options = torch.ops.aten, kwargs or {}
        copies = (aten.detach, aten.alias, aten.clone, aten._to_copy)  # by checkpointing and device maps
        if func.overloadpacket in copies and options.get("dtype") in (None, torch.bool):
            return cls(args[0].mask, options.get("device") or args[0].device)
        raise _refusal(func)

    def __getitem__(self, index: Any) -> Any:
        if not _drops_heads(index):
            return super().__getitem__(index)
        return self.mask[index] if torch.compiler.is_compiling() else IndexersMask(self.mask, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RuleTensor(shape={tuple(self.shape)})"


class IndexersMask:
    """`mask[:, 0, :, :]`. DeepSeek's indexer scores every pair, and hides some with the inverse of this."""

    dtype = torch.bool

    def __init__(self, mask: Mask, device: torch.device) -> None:
        self._mask, self._device = mask, device

    def __invert__(self) -> Tensor:
        return ~self._mask.packed_rule().dense().to(self._device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _refusal(name)


def _drops_heads(index: Any) -> bool:
    if not isinstance(index, tuple) or len(index) < 2 or type(index[1]) is not int or index[1] != 0:
        return False
    return all(isinstance(part, slice) and part == slice(None) for part in (index[0], *index[2:]))


def _refusal(operation: Any) -> Exception:
    return NotImplementedError(
        f"this model computes with its attention mask ({operation}) instead of handing it to the attention function, "
        "so it cannot attend over a pattern; load it with attn_implementation='sdpa' or 'eager'"
    )


def make_mask(**request: Any) -> Any:
    """The mask function, which transformers calls once per forward pass and kind of layer."""
    if isinstance(given := request.get("attention_mask"), Mask):
        return given
    if not torch.compiler.is_compiling() or (torch.compiler.is_dynamo_compiling() and _keeps_positions(request)):
        return make_eager_mask(**request)
    return _mask({} if torch.compiler.is_dynamo_compiling() else _models_marks(), **request)


def _keeps_positions(request: dict[str, Any]) -> bool:
    """Whether the model's `position_ids` may be only in its own frame, which a graph cannot read.

    So it is with encoders, and with the decoders that insist on a mask for their indexer.
    """
    if not request["q_length"] == request["kv_length"] > 1:
        return False
    if "allow_is_bidirectional_skip" in request:
        return True
    is_causal = request.get("mask_function") is masking_utils.causal_mask_function
    return is_causal and not request.get("allow_is_causal_skip", True)


@torch.compiler.disable
def make_eager_mask(**request: Any) -> RuleTensor:
    with unobserved():
        mask = _mask(_models_marks() if request["q_length"] > 1 else {}, **request)
    return RuleTensor(mask, mask.rule.device)


def _mask(
    marks: dict[str, Any],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Mask:
    padding, device = None, torch.device(device)
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise ValueError(f"attention_mask must be [batch, keys] or 4-D, got {list(attention_mask.shape)}")
        padding = torch.nn.functional.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
    if isinstance(q_offset, Tensor):  # of a static cache, whose layers advance it in place
        q_offset = q_offset.reshape(()).clone()
    reach = reach_of(mask_function, has_custom_parts=use_vmap, may_wait=q_length > 1)
    sizes = batch_size, q_length, kv_length
    rule = MaskRule(mask_function, reach, *sizes, device, q_offset, kv_offset, padding, use_vmap)
    if reach.is_range and not reach.is_band:
        rule = rule.searched()
    may_be_compiled = not (allow_is_causal_skip or "allow_is_bidirectional_skip" in others)
    is_step = q_length == 1 and (may_be_compiled or torch.compiler.is_compiling())
    return Mask(rule, marks, without_waiting(rule, device) if is_step else None)


def _models_marks() -> dict[str, Any]:
    """Of the model that asks for a mask. Some, such as ModernBERT, hand their `position_ids` to nothing of ours."""
    frame: FrameType | None = sys._getframe(1)  # not its own, whose locals would then hold every caller's in a cycle
    while frame is not None and not isinstance(frame.f_locals.get("self"), torch.nn.Module):
        frame = frame.f_back
    arguments = {} if frame is None else frame.f_locals
    keywords = arguments.get("kwargs")
    given = {**(keywords if isinstance(keywords, dict) else {}), "position_ids": arguments.get("position_ids")}
    return {name: given[name] for name in MARKS if given.get(name) is not None}
