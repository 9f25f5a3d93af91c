"""Times the compatibility layers beside what their users would otherwise run.

- The three block steps (sdd, softmax, dsd) beside the same three done densely, without a mask.
- `SparseSelfAttention` beside compiled FlexAttention, at several block sizes, on Fixed and BigBird layouts.

Every result is first checked against float64 on sampled rows. Progress goes to stderr and Markdown tables to stdout.
The exit status is 1 if one of our results was wrong. On the CPU the problems are smaller, and FlexAttention is left
out, since it has no backward there.
"""

import argparse
import json
import multiprocessing
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.flex import block_lists as block_lists
from bench.limits import describe_machine
from bench.problem import Problem, by_autograd
from bench.report import number, table
from bench.workloads import Layout

from csr_attention import Pattern, explain
from csr_attention.compat import deepspeed, triton
from csr_attention.diagnostics.measure import median_ms
from csr_attention.diagnostics.reference import TOLERANCE

Row = dict[str, Any]
Attend = Callable[[Tensor, Tensor, Tensor], Any]

BLOCK, DENSITY = 64, 0.1
STEP_SHAPES = {"cuda": [(2, 16, 64), (2, 16, 128), (1, 8, 64)], "cpu": [(1, 4, 64)]}  # batch, heads, dim
MODULE_SHAPES = {"cuda": (4, 16, 64), "cpu": (1, 4, 64)}
TOKENS = {"cuda": 4096, "cpu": 1024}

LAYOUTS = [(name, block) for name in ("Fixed", "BigBird") for block in (16, 64, 128)]
FINEST = 16

FLEX_BLOCKS = [(128, 128), (128, 64), (64, 64), (64, 16), (16, 16)]
"""Queries by keys. The first is FlexAttention's default, and for each layout one of them needs no element mask."""


class Settings(NamedTuple):
    device: str
    tokens: int
    seconds: float

    def problem(self, layout: Tensor, block: int, shape: tuple[int, int, int]) -> Problem:
        dtype = torch.float16 if self.device == "cuda" else torch.float32
        pattern = Pattern.from_block_layout(layout.to(self.device), block)
        return Problem.from_pattern(pattern, Layout(*shape, dtype=dtype), self.device)


@torch.autograd.set_multithreading_enabled(False)  # as in benchmark.py
def measure(name: str, contestant: str, attend: Attend, problem: Problem, seconds: float, roundings: int = 1) -> Row:
    """Checks and times `attend`, whose error may grow with each result that it rounds."""
    runs = by_autograd(attend, problem.qkv, problem.grad_out)
    error = max(problem.reference.errors(runs.results(problem.reference.grad_out())).values())
    status = "ok" if error <= roundings * TOLERANCE[problem.layout.dtype] else "wrong"
    forward, step = (median_ms(run, problem.device, seconds=seconds) for run in (runs.forward, runs.step))
    print(
        f"{name}, {contestant}: {number(forward)} / {number(step)} ms, error {error:.0e}", file=sys.stderr, flush=True
    )
    times = {"forward_ms": forward, "step_ms": step}
    return {"problem": name, "contestant": contestant, "status": status, "error": error, **times}


def warm_up(attend: Attend, problem: Problem) -> None:
    """Compiles and loads all that `measure` will run, and leaves the GPU idle."""
    runs = by_autograd(attend, problem.qkv, problem.grad_out)
    runs.forward()
    problem.reference.errors(runs.results(problem.reference.grad_out()))


def time_steps(settings: Settings, shape: tuple[int, int, int]) -> list[Row]:
    batch, heads, dim = shape
    side, scale = settings.tokens // BLOCK, dim**-0.5
    torch.manual_seed(0)
    layout = (torch.rand(heads, side * side).argsort(1) < max(round(DENSITY * side * side), 1)).view(heads, side, side)
    name = f"batch {batch}, {heads} heads of {dim}"
    problem = settings.problem(layout, BLOCK, shape)

    def steps(matmul: Any, softmax: Any) -> Attend:
        sdd, dsd, weigh = (
            matmul(layout, BLOCK, "sdd", trans_b=True),
            matmul(layout, BLOCK, "dsd"),
            softmax(layout, BLOCK),
        )
        return lambda q, k, v: dsd(weigh(sdd(q, k), scale=scale), v)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ((q * scale) @ k.mT).softmax(3) @ v

    contestants = [
        ("triton", steps(triton.matmul, triton.softmax), problem),
        ("deepspeed", steps(deepspeed.MatMul, deepspeed.Softmax), problem),
        ("dense", dense, settings.problem(torch.ones(side, side), BLOCK, shape)),
    ]
    return [measure(name, *contestant, settings.seconds, roundings=3) for contestant in contestants]


def module_for(name: str, block: int, settings: Settings) -> tuple[deepspeed.SparseSelfAttention, Problem]:
    """With the config's defaults, and the same random blocks in every process."""
    random.seed(0)
    shape = MODULE_SHAPES[settings.device]
    config = getattr(deepspeed, f"{name}SparsityConfig")(shape[1], block)
    module = deepspeed.SparseSelfAttention(config, max_seq_length=settings.tokens).to(settings.device)
    return module, settings.problem(module.master_layout[0], block, shape)


def time_module(name: str, block: int, settings: Settings) -> Row:
    module, problem = module_for(name, block, settings)
    row = measure(f"{name}, block {block}", "SparseSelfAttention", module, problem, settings.seconds)
    return {**row, "engine": explain(*problem.qkv, problem.offset, problem.columns).engine}


def flex_mask(layout: Tensor, block: int, flex_block: tuple[int, int]) -> BlockMask:
    """Exact, with full blocks marked as such. Every layout is looked up at one size, so that one compile serves all."""
    fine = layout.bool().repeat_interleave(block // FINEST, 0).repeat_interleave(block // FINEST, 1)
    tiles = fine.unflatten(1, (-1, flex_block[1] // FINEST)).unflatten(0, (-1, flex_block[0] // FINEST))[None, None]
    is_full = tiles.all((3, 5))
    return BlockMask.from_kv_blocks(
        *block_lists(tiles.any((3, 5)) & ~is_full),
        *block_lists(is_full),
        BLOCK_SIZE=flex_block,
        mask_mod=lambda b, h, i, j: fine[i // FINEST, j // FINEST],
    )


def time_flex(flex_block: tuple[int, int], settings: Settings, *, compile_only: bool = False) -> list[Row]:
    """Runs in a process of its own, since it changes Inductor's settings."""
    options = _fit_flex_to(*flex_block)
    compiled, rows = torch.compile(flex_attention, dynamic=False), []
    for name, block in LAYOUTS:
        module, problem = module_for(name, block, settings)
        mask = flex_mask(module.master_layout[0], block, flex_block)
        attend = partial(compiled, block_mask=mask, kernel_options=options)
        if compile_only:
            warm_up(attend, problem)
            break
        contestant = f"Flex {flex_block[0]}×{flex_block[1]}"
        rows.append(measure(f"{name}, block {block}", contestant, attend, problem, settings.seconds))
    return rows


def _fit_flex_to(queries: int, keys: int) -> Any:
    """The forward's options for such blocks. The backward refuses them before it reads options, so it is patched."""
    from torch._inductor import choices, config

    config.compile_threads = 1
    if (queries, keys) == FLEX_BLOCKS[0]:
        return None
    warps = min(queries // 16, 4)
    backward = SimpleNamespace(
        block_m1=keys, block_n1=keys, block_m2=queries, block_n2=keys, num_stages=3, num_warps=min(warps, keys // 8)
    )
    choices.InductorChoices.get_flex_attention_bwd_configs = lambda *_, **__: [backward]  # type: ignore
    return {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_warps": warps, "fwd_num_stages": 3}


def run(settings: Settings) -> dict[str, Any]:
    """Each variant of FlexAttention compiles in its own process, side by side. Then all are timed in turn."""
    variants = FLEX_BLOCKS if settings.device == "cuda" else []
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in variants]
        compiles = [w.submit(time_flex, variant, settings, compile_only=True) for w, variant in zip(workers, variants)]
        for name, block in LAYOUTS if variants else []:  # our kernels compile meanwhile
            warm_up(*module_for(name, block, settings))
        errors = [job.exception() for job in compiles]

        machine = describe_machine(torch.device(settings.device))
        steps = [row for shape in STEP_SHAPES[settings.device] for row in time_steps(settings, shape)]
        modules, failures = [time_module(name, block, settings) for name, block in LAYOUTS], []
        for worker, variant, error in zip(workers, variants, errors):
            job = worker.submit(time_flex, variant, settings) if error is None else None
            if job and (error := job.exception()) is None:
                modules += job.result()
            else:
                failures.append(f"Flex {variant[0]}×{variant[1]} failed: {type(error).__name__}: {str(error)[:300]}")
    return {"machine": machine, "tokens": settings.tokens, "steps": steps, "modules": modules, "failures": failures}


def is_ours(row: Row) -> bool:
    return row["contestant"] != "dense" and not row["contestant"].startswith("Flex")


def comparison(rows: list[Row]) -> str:
    """Each of our rows beside the fastest right peer, which is chosen for the forward and for the step apart."""
    lines = []
    for ours in filter(is_ours, rows):
        peers = [r for r in rows if r["problem"] == ours["problem"] and not is_ours(r) and r["status"] == "ok"]
        line = [ours["problem"], ours["contestant"] + (f" ({ours['engine']})" if "engine" in ours else "")]
        for key in ("forward_ms", "step_ms"):
            line.append(number(ours[key]) if ours["status"] == "ok" else "WRONG")
            if peers and ours["status"] == "ok":
                time, peer = min((peer[key], peer["contestant"]) for peer in peers)
                line += [f"{number(time)} {peer}", f"{time / ours[key]:.2f}×"]
            else:
                line += ["", ""]
        lines.append(line)
    return table(["Problem", "Ours", "Forward", "Peer", "Speed-up", "Step", "Peer", "Speed-up"], lines)


def markdown(results: dict[str, Any]) -> str:
    machine, rows = results["machine"], results["steps"] + results["modules"]
    wrong = [f"{r['contestant']} is wrong on {r['problem']}, by {r['error']:.0e}" for r in rows if r["status"] != "ok"]
    parts = [
        f"{machine['name']}, torch {machine['torch']}, {results['tokens']:,} tokens. Times are median milliseconds; "
        "a step is forward plus backward.",
        f"The three steps at block {BLOCK}, on a random {DENSITY:.0%} of the blocks:",
        comparison(results["steps"]),
        "SparseSelfAttention:",
        comparison(results["modules"]),
        *wrong,
        *results["failures"],
    ]
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--tokens", type=int, help="a multiple of 128 from 384 (default: 4096 on CUDA, 1024 on the CPU)"
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="time spent on each median")
    parser.add_argument("--json", type=Path, help="where to keep the results")
    args = parser.parse_args(argv)
    tokens = TOKENS[args.device] if args.tokens is None else args.tokens
    if tokens < 384 or tokens % 128:
        parser.error(f"--tokens must be a multiple of 128, and at least 384, got {tokens}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    results = run(Settings(args.device, tokens, args.seconds))
    print(markdown(results), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return any(is_ours(row) and row["status"] != "ok" for row in results["steps"] + results["modules"])


if __name__ == "__main__":
    sys.exit(main())
