"""The other ways to attend, and what the runner and the report know about each."""

import importlib
from typing import Any, NamedTuple

from ..case import NotInstalled

GPU, CPU, BOTH = ("cuda",), ("cpu",), ("cuda", "cpu")

FLEX_BLOCKS = {f"flex-{queries}x{keys}": (queries, keys) for queries, keys in ((128, 64), (64, 64), (64, 16), (16, 16))}
"""FlexAttention with smaller blocks than its default. For each block layout one of them needs no element mask."""


class Peer(NamedTuple):
    devices: tuple[str, ...]
    by_default: tuple[str, ...] = BOTH  # the devices on which it runs unasked
    compiles: int = 0  # a rank: the higher, the longer it takes
    is_specialist: bool = False  # it cannot take an arbitrary pattern


PEERS = {
    "paddle": Peer(GPU),
    "flex": Peer(GPU, compiles=2),
    **{name: Peer(GPU, compiles=2) for name in FLEX_BLOCKS},
    "sdpa": Peer(BOTH),  # as transformers calls it
    "sdpa-cudnn": Peer(GPU),
    "sdpa-efficient": Peer(GPU),
    "sdpa-cpu": Peer(CPU),
    "sdpa-each": Peer(BOTH),
    "dense": Peer(BOTH),
    "gathered": Peer(BOTH),
    "scatter": Peer(BOTH, by_default=CPU),
    "pyg": Peer(BOTH),
    "pyg-compiled": Peer(BOTH, by_default=GPU, compiles=3),
    "flash": Peer(GPU, is_specialist=True),
    "cudnn-frontend": Peer(GPU, is_specialist=True),
    "fla": Peer(GPU, compiles=4, is_specialist=True),
    "anemoi": Peer(GPU, compiles=1, is_specialist=True),
}


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NotInstalled(f"it needs `pip install {package}` ({error})") from error
