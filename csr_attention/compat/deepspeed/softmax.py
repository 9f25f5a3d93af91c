"""DeepSpeed's block-sparse softmax."""

from torch import Tensor

from ...call import checks
from .. import blocks
from .masks import as_attn_mask, as_key_padding, as_rpe, check_mode


class Softmax:
    """The softmax over each row's stored blocks. `layout` is `[H, R, C]` or `[R, C]`; `bench` is ignored."""

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        self.layout, self.block, self.bench = layout, block, bench
        self._layout = blocks.BlockLayout(layout, block)

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        """The softmax of `x * scale + rpe` under both masks. As in DeepSpeed, **it overwrites `x`**.

        Args:
            x: `[B, nnz, block, block]`. Differentiate through the result, not through `x`.
            rpe: Dense, `[B, H, L, L]`, in the dtype of `x`, as are the masks.
            key_padding_mask: `[B, L]`.
            attn_mask: `[L, L]`.
            key_padding_mask_mode, attn_mask_mode: "add" adds the mask to the scores; with "mul", zero hides.
        """
        layout = self._layout
        scores = layout.check_values("x", x[None] if checks.check_float("x", x).dim() == 3 else x)
        shape = (len(scores), *layout.shape)
        add, hide = [], []
        for name, term, shaped, mode in (
            ("rpe", rpe, as_rpe, "add"),
            ("key_padding_mask", key_padding_mask, as_key_padding, key_padding_mask_mode),
            ("attn_mask", attn_mask, as_attn_mask, attn_mask_mode),
        ):
            check_mode(f"{name}_mode", mode)
            if term is not None:
                picked = layout.gather(shaped(blocks.check_like(name, term, x), shape))
                if mode == "add":
                    add.append(picked)
                else:
                    hide.append(picked == 0)
        weights = blocks.softmax(scores, layout, scale=blocks.check_scale(scale), add=add, hide=hide)
        # Writing through an alias keeps `x` the scores in autograd's eyes, so it may be a leaf.
        return (x.detach() if x.requires_grad else x).copy_(weights if x.dim() == 4 else weights[0])
