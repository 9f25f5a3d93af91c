"""PyTorch Geometric's attention layers, without their tensors per edge, head and channel."""

try:
    import torch_geometric  # noqa: F401
except ImportError as error:
    raise ImportError("this module needs PyTorch Geometric; run: pip install 'csr_attention[pyg]'") from error

from .conv import TransformerConv
from .gat import GATConv
from .gatv2 import GATv2Conv

__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]
