"""Compares the engines with dense float64 on seeded random problems, or with --soak looks for leaks.

    python scripts/fuzz.py --device cuda --seeds 0 3000 --workers 8 --seconds 120
    CSR_ATTENTION_ARCH=80 python scripts/fuzz.py --engines tile   # its other back end
    python scripts/fuzz.py --device cuda --soak 10000

A failing seed is printed with its problem; `--seeds N N+1` runs it again. The exit status is 1 after any failure.
"""

import argparse
import gc
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "support")]

from fuzzing import check_case, soak_step  # noqa: E402
from problems import Target  # noqa: E402

from csr_attention.engines.choice import ENGINES  # noqa: E402
from csr_attention.runtime.gpus import describe  # noqa: E402

HOST_LEAK, DEVICE_LEAK = 32 * 2**20, 2**20
"""The growth in bytes that counts as a leak. The host's allocator keeps some freed memory, so it gets more room."""


def fuzz(targets: list[Target], seeds: range, deadline: float) -> tuple[int, int]:
    """How many cases ran, and how many of them failed."""
    ran = failed = 0
    for seed in seeds:
        for target in targets:
            if time.time() > deadline:
                return ran, failed
            ran += 1
            try:
                check_case(seed, target)
            except Exception as error:
                failed += 1
                print(f"FAILED {target.engine} seed {seed}: {error!r}", flush=True)
                if isinstance(error, torch.AcceleratorError):  # nothing more can run in this process
                    return ran, failed
    return ran, failed


def fuzz_in_parallel(targets: list[Target], seeds: range, workers: int, seconds: float) -> bool:
    started = time.time()
    if workers == 1:
        counts = [fuzz(targets, seeds, started + seconds)]
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            jobs = [pool.submit(fuzz, targets, seeds[n::workers], started + seconds) for n in range(workers)]
            counts = [job.result() for job in jobs]
    ran, failed = map(sum, zip(*counts))
    print(f"{ran} of {len(seeds) * len(targets)} cases ran in {time.time() - started:.0f} s; {failed} failed")
    return failed == 0


def soak(target: Target, steps: int) -> bool:
    """Steps on new patterns and closures, and compares the memory held after a tenth of them and after all."""
    before = (0, 0)
    for step in range(steps):
        if step == steps // 10:
            before = memory_held(target.device)
        soak_step(target, step)
    host, device = (after - earlier for after, earlier in zip(memory_held(target.device), before))
    print(f"{target.engine}: over {steps} steps the host grew by {host / 2**20:.1f} MiB, the device by {device} bytes")
    return host < HOST_LEAK and device < DEVICE_LEAK


def memory_held(device: str) -> tuple[int, int]:
    """The process's resident bytes, from Linux's /proc, and the bytes in its tensors on the GPU."""
    gc.collect()
    resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(resident.split()[1]) * 1024, 0 if device == "cpu" else torch.cuda.memory_allocated(device)


def engines_on(device: str) -> list[str]:
    if device == "cpu":
        return ["staged", "chunked", "auto"]
    return ["staged", "chunked", "gather", "auto"] + ["tile"] * (describe(torch.device(device)).capability >= (8, 0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engines", nargs="+", choices=["auto", *ENGINES], help="default: all")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 1000], metavar=("FIRST", "END"))
    parser.add_argument("--workers", type=int, default=1, help="processes that share the seeds")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--soak", type=int, nargs="?", const=10_000, metavar="STEPS", help="look for leaks instead")
    args = parser.parse_args()
    targets = [Target(args.device, engine) for engine in args.engines or engines_on(args.device)]
    if args.soak:
        return sum(not soak(target, args.soak) for target in targets) > 0
    return not fuzz_in_parallel(targets, range(*args.seeds), args.workers, args.seconds)


if __name__ == "__main__":
    sys.exit(main())
