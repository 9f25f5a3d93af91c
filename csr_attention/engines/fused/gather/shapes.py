"""How a pass is laid out on the GPU: with about 128 bytes in flight for each thread, and everything in registers."""

from typing import NamedTuple

import torch

from ..variants import Pass, Variant, lanes_for_features

WARP = 32
TENSOR_CORE_LANES, TENSOR_CORE_DIM, TENSOR_CORE_FEATURES = 4, 64, 32


class Shape(NamedTuple):
    lanes: int  # threads that share a row
    unroll: int  # entries that they read at once
    max_threads: int  # in a block


def shape_of(which: Pass, variant: Variant) -> Shape:
    vectors, has_function = variant.vectors, variant.product_mod is not None
    if variant.by_tensor_cores:
        if has_function and vectors > TENSOR_CORE_LANES:
            return Shape(TENSOR_CORE_LANES, 1, 256)
        return Shape(TENSOR_CORE_LANES, 2, 384 if which == Pass.QUERY or has_function else 512)
    if variant.has_edges and (which != Pass.KEY or has_function):
        return _with_edges(variant)
    if vectors > 2 * WARP:
        return Shape(WARP, 1, 256)
    if variant.key_dim == 1 and vectors >= 4 and which != Pass.KEY:  # every lane repeats the score, so they are few
        return Shape(vectors // 2, 4, 512)
    if has_function and variant.key_dim > 1 and variant.dtype != torch.float32:  # each channel has a state of its own
        return Shape(vectors, 4, 512) if vectors <= WARP else Shape(WARP, 2, 256)
    if vectors >= 8:  # two vectors to a lane halve the shuffles and exponentials
        return Shape(vectors // 2, 2, 384 if which == Pass.KEY and variant.dtype != torch.float32 else 512)
    return Shape(vectors, 4, 512)


def suits_tensor_cores(variant: Variant) -> bool:
    """To apply its projections. Four lanes must hold a row, and sums of features would not fit float16's range."""
    is_narrow = variant.dim <= TENSOR_CORE_DIM and max(variant.projected) <= TENSOR_CORE_FEATURES
    return is_narrow and variant.dtype == torch.bfloat16


def _with_edges(variant: Variant) -> Shape:
    """A lane has one vector of a row, or two where only features come with an entry; and at most two quads of those."""
    vectors, is_light = variant.vectors, variant.features.isdisjoint(("edge_key", "edge_value", "product_mod"))
    lanes = max(vectors // 2 if is_light and vectors >= 8 else vectors, lanes_for_features(max(variant.projected)) // 2)
    return Shape(lanes, 2, 384) if lanes <= WARP else Shape(WARP, 1, 256)
