"""`vmap` inside an operator."""

import contextlib
from collections.abc import Iterator

import torch

_KEYS = ("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchBatched", "FuncTorchVmapMode")


@contextlib.contextmanager
def allowing_vmap() -> Iterator[None]:
    """An operator that a dispatch mode has called runs with the keys of `torch.func` turned off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield
