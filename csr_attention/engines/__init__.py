"""The engines, the choice between them, and their link to autograd.

An engine is a module with a `NAME` and these functions; the fused ones also estimate their `cost(call)` in seconds.

    refusal(call) -> str | None                                  why it cannot serve the call
    forward(call, *, training) -> Forward
    backward(call, saved, grad_out, grad_lse) -> Gradients
"""
