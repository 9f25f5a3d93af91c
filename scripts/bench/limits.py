"""What the machine can do at best, and so the least time and memory in which a problem could be solved."""

import platform
from typing import Any

import torch

from csr_attention.diagnostics.measure import median_ms

from .problem import Problem


def describe_machine(device: torch.device) -> dict[str, Any]:
    """With the bandwidth of a copy, counting bytes read and written, and the rate of a large matrix product."""
    on_gpu = device.type == "cuda"
    source = torch.ones(1 << (31 if on_gpu else 27), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    side, dtype = (8192, torch.bfloat16) if on_gpu else (1024, torch.float32)
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    return {
        "name": torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "copy_gb_per_s": 2 * source.nbytes / median_ms(lambda: target.copy_(source), device, seconds=0.02) / 1e6,
        "matmul_tflop_per_s": 2 * side**3 / median_ms(lambda: a @ b, device, seconds=0.02) / 1e9,
    }


def describe_problem(problem: Problem, machine: dict[str, Any]) -> dict[str, Any]:
    """With its memory budget and its floors.

    A forward reads q, k and v, writes the output and takes two products for each entry. A backward reads them again
    with the output's gradient, writes three gradients and takes four. Recomputation and indices do not count.
    """
    query, key, _ = problem.qkv
    qkv_bytes, out_bytes = sum(t.nbytes for t in problem.qkv), problem.grad_out.nbytes
    csr_bytes = problem.offset.nbytes + problem.columns.nbytes
    transpose_bytes = problem.offset[..., 0].nbytes * (problem.num_keys + 1) + problem.columns.nbytes
    product_flops = 2 * problem.entries * problem.layout.dim

    def floor(nbytes: int, products: int) -> dict[str, Any]:
        flops = products * product_flops
        moving, computing = nbytes / machine["copy_gb_per_s"] / 1e6, flops / machine["matmul_tflop_per_s"] / 1e9
        bound = "bytes" if moving > computing else "FLOPs"
        return {"ms": max(moving, computing), "bound": bound, "bytes": nbytes, "flops": flops}

    return {
        "query_shape": list(query.shape),
        "key_shape": list(key.shape),
        "dtype": str(query.dtype).removeprefix("torch."),
        "entries": problem.entries,
        "csr_bytes": csr_bytes,
        "budget_bytes": 2 * (qkv_bytes + out_bytes) + csr_bytes + transpose_bytes,
        "forward_floor": floor(qkv_bytes + out_bytes, 2),
        "step_floor": floor(3 * qkv_bytes + 2 * out_bytes, 6),
    }
