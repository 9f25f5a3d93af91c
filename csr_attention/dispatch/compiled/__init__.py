"""The package as custom operators, for `torch.compile`, `torch.export` and meta tensors.

A graph sees each operator as one node and knows only the shapes of its results, so a pattern's values are never baked
in, and checks, plans and the choice of engine all happen when the graph runs. Eager calls do not come this way: an
operator costs several times as much to enter as an `autograd.Function`.
"""

from . import flops  # noqa: F401 (it registers formulas)
from .attention import attend
from .stages import SUMMED_WEIGHTS, WEIGHTS, run_stage

__all__ = ["SUMMED_WEIGHTS", "WEIGHTS", "attend", "run_stage"]
