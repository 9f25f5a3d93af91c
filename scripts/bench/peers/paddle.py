"""Our rendering of Paddle's recipe, not Paddle itself: SDDMM, softmax and SpMM, head by head, in float32.

It is timed at its best. The handle, descriptors, workspace and results are made once, and neither the conversion to
float32 nor the sum of gradients over grouped heads is timed.
"""

import ctypes
import itertools
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..case import Contestant, NotApplicable
from ..problem import Problem

SOFTMAX_SOURCE = Path(__file__).with_name("paddle_softmax.cu")
WARPS_PER_BLOCK = 4
WORKSPACE_BYTES = 1 << 30

PLAIN, TRANSPOSED = 0, 1
FLOAT32, INT32, ROW_MAJOR, BASE_ZERO, DEFAULT_ALGORITHM = 0, 2, 2, 0, 0


def paddle(problem: Problem) -> Contestant:
    if problem.qkv[0].dtype == torch.float64:
        raise NotApplicable("it computes in float32")
    recipe = _Recipe(problem)
    return Contestant(recipe.step, recipe.results, (recipe.query, recipe.key, recipe.value))


class _Head(NamedTuple):
    """One head's arrays, and its cuSPARSE descriptors, named as in the equations of attention."""

    offset: Tensor
    weights: Tensor
    grad_scores: Tensor
    p: c_void_p
    ds: c_void_p
    k: c_void_p
    v: c_void_p
    q: c_void_p
    o: c_void_p
    do: c_void_p
    dq: c_void_p
    dk: c_void_p
    dv: c_void_p


class _Recipe:
    def __init__(self, problem: Problem) -> None:
        import cupy

        self.problem = problem
        self.cusparse = _Cusparse(cupy.cuda.device.get_cusparse_handle(), problem.device)
        module = cupy.RawModule(code=SOFTMAX_SOURCE.read_text())
        self.softmax, self.softmax_backward = map(module.get_function, ("softmax_forward", "softmax_backward"))
        self.launch = (-(-problem.num_rows // WARPS_PER_BLOCK),), (32 * WARPS_PER_BLOCK,)
        self.scalars = numpy.int32(problem.num_rows), numpy.float32(problem.dim**-0.5)

        self.query, self.key, self.value = (t.detach().float().contiguous() for t in problem.qkv)
        self.grad_out = torch.randn_like(self.query)
        self.out, self.grad_query = torch.zeros_like(self.query), torch.zeros_like(self.query)
        batch, heads, _, dim = self.query.shape
        self.grad_key, self.grad_value = (self.query.new_zeros(batch, heads, problem.num_keys, dim) for _ in range(2))
        self.heads = [self._head(b, h) for b, h in itertools.product(range(batch), range(heads))]

    def step(self) -> None:
        multiply = self.cusparse.multiply
        for h in self.heads:
            multiply("cusparseSDDMM", PLAIN, TRANSPOSED, h.q, h.k, h.p)
            self.softmax(*self.launch, (h.offset.data_ptr(), h.weights.data_ptr(), *self.scalars))
            multiply("cusparseSpMM", PLAIN, PLAIN, h.p, h.v, h.o)
        for h in self.heads:
            multiply("cusparseSpMM", TRANSPOSED, PLAIN, h.p, h.do, h.dv)
            multiply("cusparseSDDMM", PLAIN, TRANSPOSED, h.do, h.v, h.ds)
            arrays = h.offset.data_ptr(), h.weights.data_ptr(), h.grad_scores.data_ptr()
            self.softmax_backward(*self.launch, (*arrays, *self.scalars))
            multiply("cusparseSpMM", PLAIN, PLAIN, h.ds, h.k, h.dq)
            multiply("cusparseSpMM", TRANSPOSED, PLAIN, h.ds, h.q, h.dk)

    def results(self, grad_out: Tensor) -> tuple[Tensor, ...]:
        self.grad_out.copy_(grad_out)
        self.step()
        self.grad_out.normal_()
        summed = (t.unflatten(1, (self.key.shape[1], -1)).sum(2) for t in (self.grad_key, self.grad_value))
        return self.out, self.grad_query, *summed

    def _head(self, b: int, h: int) -> _Head:
        problem, heads = self.problem, self.query.shape[1]
        pattern = b % problem.offset.shape[0], h * problem.offset.shape[1] // heads
        offset, columns = problem.offset[pattern], problem.columns[pattern]
        entries = int(offset[-1])
        weights, grad_scores = self.query.new_zeros(entries), self.query.new_zeros(entries)
        shared = (t[b, h * self.key.shape[1] // heads] for t in (self.key, self.value))
        own = (t[b, h] for t in (self.query, self.out, self.grad_out, self.grad_query, self.grad_key, self.grad_value))
        sparse = (self.cusparse.csr(offset, columns, values, problem.num_keys) for values in (weights, grad_scores))
        return _Head(offset, weights, grad_scores, *sparse, *map(self.cusparse.dense, (*shared, *own)))


class _Cusparse:
    """The few calls needed. Every pointer and 64-bit size is wrapped, because ctypes passes a bare int as 32 bits."""

    def __init__(self, handle: int, device: torch.device) -> None:
        self.library = ctypes.CDLL("libcusparse.so.12")  # also its name in CUDA 13; torch has loaded it
        self.handle = c_void_p(handle)
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self.one, self.zero, self.needed = c_float(1), c_float(0), c_size_t()

    def dense(self, matrix: Tensor) -> c_void_p:
        descriptor, (rows, dim) = c_void_p(), map(c_int64, matrix.shape)
        self._call("cusparseCreateDnMat", byref(descriptor), rows, dim, dim, _pointer(matrix), FLOAT32, ROW_MAJOR)
        return descriptor

    def csr(self, offset: Tensor, columns: Tensor, values: Tensor, width: int) -> c_void_p:
        descriptor = c_void_p()
        sizes, arrays = map(c_int64, (len(offset) - 1, width, len(values))), map(_pointer, (offset, columns, values))
        self._call("cusparseCreateCsr", byref(descriptor), *sizes, *arrays, INT32, INT32, BASE_ZERO, FLOAT32)
        return descriptor

    def multiply(self, name: str, op_a: int, op_b: int, a: c_void_p, b: c_void_p, c: c_void_p) -> None:
        arguments = (self.handle, op_a, op_b, byref(self.one), a, b, byref(self.zero), c, FLOAT32, DEFAULT_ALGORITHM)
        self._call(f"{name}_bufferSize", *arguments, byref(self.needed))
        if self.needed.value > WORKSPACE_BYTES:
            raise NotApplicable(f"{name} needs a workspace of {self.needed.value} bytes")
        self._call(name, *arguments, _pointer(self.workspace))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
