"""How a call reaches an engine: the prepared call, autograd, `torch.compile` and DTensor."""
