"""Every way to batch or differentiate a function `f` from one short vector to another, at the point `x`."""

import torch
from torch import func
from torch.autograd import forward_ad, functional


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def dual_without_grad(f, x):
    with torch.no_grad():
        return dual(f, x)


def gradient(f, x, **options):
    return torch.autograd.grad(f(x).sum(), x, **options)[0]


def pull_back(f, x):
    """A backward whose forward ran outside any transform, and three output gradients."""
    out = f(x := x.clone().requires_grad_())
    return lambda grad, **options: torch.autograd.grad(out, x, grad, **options)[0], several(out.detach())


def several(x):
    return torch.stack([x, x.cos(), -x])


def batched_grads(f, x):
    backward, grads = pull_back(f, x)
    return backward(grads, is_grads_batched=True)


def vmap_of_backward(f, x):
    backward, grads = pull_back(f, x)
    return func.vmap(backward)(grads)


def dual_in_backward(f, x):
    backward, grads = pull_back(f, x)
    return dual(backward, grads[0])


def scalar(f):
    return lambda x: f(x).sum()


TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f, 1, 1, randomness="same")(several(x).T),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f, randomness="same"), randomness="same")(several(several(x))),
    "backward of vmap": lambda f, x: gradient(func.vmap(f, randomness="same"), several(x).requires_grad_()),
    "vmap of grad": lambda f, x: func.vmap(func.grad(scalar(f)), randomness="same")(several(x)),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacrev without grad": torch.no_grad()(lambda f, x: func.jacrev(f)(x)),
    "jacfwd": lambda f, x: func.jacfwd(f, randomness="same")(x),
    "hessian": lambda f, x: func.jacfwd(func.jacrev(f), randomness="same")(x),
    "jacrev of jacrev": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(f, randomness="same"))(x),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f, randomness="same"), randomness="same")(x),
    "dual": dual,
    "dual without grad": dual_without_grad,
    "dual through backward": lambda f, x: dual(lambda x: gradient(f, x), x.clone().requires_grad_()),
    "dual in backward": dual_in_backward,
    "batched grads": batched_grads,
    "vmap of backward": vmap_of_backward,
    "vectorized jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "vectorized forward": lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "vectorized hessian": lambda f, x: functional.hessian(scalar(f), x, vectorize=True),
    "backward of vectorized jacobian": lambda f, x: gradient(
        lambda x: functional.jacobian(f, x, vectorize=True, create_graph=True).square(), x.clone().requires_grad_()
    ),
}
