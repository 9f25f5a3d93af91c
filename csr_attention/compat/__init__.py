"""The sparse attention interfaces of FlexAttention, Paddle, DeepSpeed, Triton and xFormers, on torch tensors."""
