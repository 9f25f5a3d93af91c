"""DeepSpeed's sparsity configs as xFormers has them: with `block_size` for `block`."""

from typing import Any

from ..deepspeed import sparsity_config as deepspeed


class SparsityConfig(deepspeed.SparsityConfig):
    def __init__(self, num_heads: int, block_size: int = 16, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_heads, block_size, *args, **kwargs)

    @property
    def block_size(self) -> int:
        return self.block

    @block_size.setter
    def block_size(self, size: int) -> None:
        self.block = size


class DenseSparsityConfig(SparsityConfig, deepspeed.DenseSparsityConfig):
    pass


class FixedSparsityConfig(SparsityConfig, deepspeed.FixedSparsityConfig):
    pass


class VariableSparsityConfig(SparsityConfig, deepspeed.VariableSparsityConfig):
    pass


class BigBirdSparsityConfig(SparsityConfig, deepspeed.BigBirdSparsityConfig):
    pass


class BSLongformerSparsityConfig(SparsityConfig, deepspeed.BSLongformerSparsityConfig):
    pass
