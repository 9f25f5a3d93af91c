"""What a caller's dispatch modes see of a step."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def names(seen):
    return {operation.overloadpacket.__name__ for operation in seen}


def operations(step):
    with Recorder() as recorder:
        step()
    return recorder.seen


def checkpointed(function, *inputs):
    """Saves operations that planning also uses, so the replay goes wrong if a first call shows them."""
    aten = torch.ops.aten
    saved = [aten.mm.default, aten.equal.default, aten.max.default, aten.arange.default, aten.index.Tensor]
    return checkpoint(
        function, *inputs, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved)
    )
