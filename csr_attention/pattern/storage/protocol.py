"""What engines and the planner may ask of a pattern, however it is stored."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from ..checks import Summary

if TYPE_CHECKING:
    from .entries import Entries


class Storage(Protocol):
    """Checked int32 indices: `Entries` or `Runs`. Only `entries` takes memory for each entry of a compact pattern."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(b, h, M, N)`."""

    @property
    def height(self) -> int:
        """How many consecutive rows share a line, and so their keys. `M` may cut the last line short."""

    @property
    def offset(self) -> Tensor:
        """`[b, h, L + 1]`: where each line's entries, or runs, begin within its head."""

    @property
    def summary(self) -> Summary:
        """What the host knows. If the builder did not, the first use waits for the device."""

    @property
    def bounds(self) -> Summary | None:
        """What its shapes allow, if it was made without a look at its values. Then every `summary` waits."""

    @property
    def num_slots(self) -> int:
        """`E`: the size of per-entry tensors."""

    def tensors(self) -> tuple[Tensor, ...]:
        """All that it holds, `offset` first."""

    def line_lengths(self) -> Tensor:
        """`[b, h, L]`, int32: the keys that each line lists."""

    def row_lengths(self) -> Tensor:
        """`[b, h, M]`, int32."""

    def entries(self, rows: range | None = None) -> "Entries":
        """These consecutive rows, or all, in CSR and in the order of `Pattern.columns`."""
