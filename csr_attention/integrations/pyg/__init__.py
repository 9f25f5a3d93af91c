"""PyTorch Geometric's `TransformerConv`, without its tensors per edge, head and channel."""

try:
    import torch_geometric  # noqa: F401
except ImportError as error:
    raise ImportError("this module needs PyTorch Geometric; run: pip install 'csr_attention[pyg]'") from error

from .conv import TransformerConv

__all__ = ["TransformerConv"]
