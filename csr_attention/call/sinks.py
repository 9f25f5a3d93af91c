"""`sink_logits`, from the results of a call without them."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def with_sinks(lse: Tensor, sink_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each row's weight that its entries keep, and its new log-sum-exp. Either input may hold -inf."""
    sinks = sink_logits[:, None]
    is_empty, is_absent = lse == -torch.inf, sinks == -torch.inf
    own, other = torch.where(is_empty, 0, lse), torch.where(is_absent, 0, sinks)
    lead = own - other
    both = torch.where(lead > 0, own - logsigmoid(lead), other - logsigmoid(-lead))
    return torch.where(is_absent, 1, lead.sigmoid()), torch.where(is_absent, lse, torch.where(is_empty, sinks, both))
