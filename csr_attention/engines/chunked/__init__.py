"""Attention in dense PyTorch operations, some rows at a time."""
