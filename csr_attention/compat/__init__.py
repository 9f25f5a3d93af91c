"""The sparse attention interfaces of Paddle, DeepSpeed, Triton and xFormers, on torch tensors."""
