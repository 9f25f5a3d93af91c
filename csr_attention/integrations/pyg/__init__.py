"""PyTorch Geometric layers that attend over a pattern."""
