"""xFormers' dense masks and layouts. True attends, and grids are flattened row by row.

They take memory for every pair of tokens. `csr_attention.patterns` builds patterns without that.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...call import checks
from ...pattern.checks import check_positive
from ..blocks import BlockLayout
from .sparsity_config import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    FixedSparsityConfig,
    VariableSparsityConfig,
)

MOST_CATEGORIES = 2**24
"""The most that `torch.multinomial` takes."""


def causal_1d_pattern(attn_size: int) -> Tensor:
    return torch.ones(attn_size, attn_size, dtype=torch.bool).tril()


def local_1d_pattern(attn_size: int, window_size: int) -> Tensor:
    """A window of an odd size, centred on each token."""
    if check_positive("window_size", window_size) % 2 == 0:
        raise ValueError(f"window_size must be odd, since it counts the token itself, got {window_size}")
    return torch.ones(attn_size, attn_size, dtype=torch.bool).tril(window_size // 2).triu(-(window_size // 2))


def local_nd_distance(*sizes: int, p: float = 2.0, weights: Sequence[float] | None = None) -> Tensor:
    """The `p`-norm between points of a grid, each axis scaled by its weight; `p=0` counts the axes that differ."""
    points = _grid(*sizes).float()
    if weights is not None:
        if len(weights) != len(sizes):
            raise ValueError(f"weights must have one value for each of the {len(sizes)} axes, got {len(weights)}")
        points = points * torch.as_tensor(weights, dtype=torch.float32)
    return torch.cdist(points, points, p=p, compute_mode="donot_use_mm_for_euclid_dist")


def local_2d_distance(H: int, W: int, p: float = 2.0) -> Tensor:
    return local_nd_distance(H, W, p=p)


def horizontal_axial_2d_distance(H: int, W: int, p: float = 2.0) -> Tensor:
    return local_nd_distance(H, W, p=p, weights=(1, 0))


def vertical_axial_2d_distance(H: int, W: int, p: float = 2.0) -> Tensor:
    return local_nd_distance(H, W, p=p, weights=(0, 1))


def local_nd_pattern(*sizes: int, distance: float, p: float = 2.0) -> Tensor:
    """Points strictly closer than `distance`."""
    return local_nd_distance(*sizes, p=p) < distance


def local_2d_pattern(H: int, W: int, distance: float, p: float = 2.0) -> Tensor:
    return local_nd_pattern(H, W, distance=distance, p=p)


def local_nd_gaussian_distribution(*sizes: int, sigma: float = 1) -> Tensor:
    """`exp(-d ** 2 / (2 * sigma ** 2))` of the Euclidean distance."""
    return torch.exp(local_nd_distance(*sizes).square() * (-0.5 / sigma**2))


def local_2d_gausian_distribution(H: int, W: int, sigma: float = 1) -> Tensor:
    """The name is spelled as in xFormers."""
    return local_nd_gaussian_distribution(H, W, sigma=sigma)


def axial_nd_pattern(*sizes: int) -> Tensor:
    """Points that differ in at most one coordinate."""
    return local_nd_distance(*sizes, p=0) <= 1


def axial_2d_pattern(H: int, W: int) -> Tensor:
    return axial_nd_pattern(H, W)


def dilated_2d_pattern(H: int, W: int, k: int = 2) -> Tensor:
    """Points a multiple of `k` apart on both axes."""
    return _alike(_grid(H, W) % check_positive("k", k))


def swin_attention_pattern(H: int, W: int, window_size: int, shift_size: int = 0) -> Tensor:
    """Square windows, the first whole one starting at `shift_size` on both axes. They do not wrap around."""
    if H % check_positive("window_size", window_size) or W % window_size:
        raise ValueError(f"window_size must divide H and W, got {window_size} for {H} and {W}")
    if not 0 <= shift_size < window_size:
        raise ValueError(f"shift_size must be from 0 to window_size - 1, got {shift_size}")
    return _alike((_grid(H, W) + -shift_size % window_size) // window_size)


def global_token_pattern(attention_query_mask: Tensor) -> Tensor:
    """The rows and columns of the tokens marked True."""
    mask = checks.check_tensor("attention_query_mask", attention_query_mask)
    if mask.dim() != 1 or mask.dtype != torch.bool:
        raise ValueError(f"attention_query_mask must be 1-D and boolean, got {list(mask.shape)} of {mask.dtype}")
    return mask[:, None] | mask


def random_pattern(attn_size: int, sparsity: float) -> Tensor:
    """Hides each pair with probability `sparsity`."""
    if not 0 < sparsity < 1:
        raise ValueError(f"sparsity must lie strictly between 0 and 1, got {sparsity}")
    return torch.rand(attn_size, attn_size) > sparsity


def random_pattern_from_probability_matrix(dist_matrix: Tensor, nnz: int) -> Tensor:
    """`nnz` pairs, drawn without replacement in proportion to their weights."""
    weights = checks.check_float("dist_matrix", dist_matrix).flatten()
    if check_positive("nnz", nnz) > (possible := int(weights.count_nonzero())):
        raise ValueError(f"nnz is {nnz}, but dist_matrix has only {possible} nonzero weights")
    if len(weights) <= MOST_CATEGORIES:
        chosen = torch.multinomial(weights, nnz)
    else:
        odds = weights.detach().double().cpu().numpy()
        chosen = torch.from_numpy(np.random.choice(len(odds), nnz, replace=False, p=odds / odds.sum()))
    mask = torch.zeros_like(weights, dtype=torch.bool)
    mask[chosen] = True
    return mask.view(dist_matrix.shape)


def alibi_pattern(threshold: float, mask_shape: Sequence[int]) -> Tensor:
    """`[H, 1, L]` for a `mask_shape` of `(H, L, L)`: where the ALiBi slope times the column is under `threshold`."""
    if len(mask_shape) != 3:
        raise ValueError(f"mask_shape must be (heads, length, length), got {tuple(mask_shape)}")
    heads = check_positive("the number of heads", mask_shape[0])
    lower = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * lower + 1, 2), *range(1, 2 * lower, 2)][:heads]
    slopes = torch.tensor([2 ** (-4 * step / lower) for step in steps], dtype=torch.float32)
    return slopes[:, None, None] * torch.arange(mask_shape[1]) < threshold


def pattern_to_layout(mask: Tensor, block_size: int) -> Tensor:
    """From `[M, N]` or `[H, M, N]`: 1 for each block that holds any True."""
    check_positive("block_size", block_size)
    if checks.check_tensor("mask", mask).dim() not in (2, 3) or any(size % block_size for size in mask.shape[-2:]):
        raise ValueError(f"mask must be [M, N] or [H, M, N], in whole blocks of {block_size}, got {list(mask.shape)}")
    return mask.bool().unflatten(-1, (-1, block_size)).any(-1).unflatten(-2, (-1, block_size)).any(-2).long()


def layout_to_pattern(layout: Tensor, block_size: int) -> Tensor:
    """Each value of `layout` spread over its block, in float32."""
    check_positive("block_size", block_size)
    return layout.float().repeat_interleave(block_size, -1).repeat_interleave(block_size, -2)


def block_sparsify_tensor(x: Tensor, mask: Tensor, block_size: int) -> Tensor:
    """The blocks of `x`, `[B, H, M, N]`, that the layout `mask` stores: `[B, nnz, block_size, block_size]`."""
    layout = BlockLayout(mask, block_size)
    if checks.check_tensor("x", x).shape[1:] != layout.shape:
        raise ValueError(f"x must be [batch, {', '.join(map(str, layout.shape))}] to fit mask, got {list(x.shape)}")
    return layout.gather(x)


def quick_fixed_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return FixedSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_variable_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return VariableSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_bigbird_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return BigBirdSparsityConfig(num_heads, block_size).make_layout(seq_len)


def quick_bslongformer_layout(num_heads: int, block_size: int, seq_len: int) -> Tensor:
    return BSLongformerSparsityConfig(num_heads, block_size).make_layout(seq_len)


def _grid(*sizes: int) -> Tensor:
    """`[points, axes]`: the coordinates of every point."""
    return torch.cartesian_prod(*(torch.arange(size) for size in sizes)).view(-1, len(sizes))


def _alike(labels: Tensor) -> Tensor:
    return (labels[:, None] == labels).all(2)
