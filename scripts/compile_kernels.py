"""Compiles every kernel with NVRTC, in a bounded set of variants. It needs no GPU.

It builds machine code for every generation of GPU. It fails on a compile error, on too much shared memory, on a kernel
that no variant reaches, and on a hot variant (one without options, at a usual head dimension) that spills registers or
whose tensor-core products are serialised.
"""

import argparse
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import leaky_relu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csr_attention import EdgeProjection, Pattern
from csr_attention.call.options import in_use
from csr_attention.dispatch.prepared import check_call
from csr_attention.engines.fused import marks, projections, totals
from csr_attention.engines.fused.architectures import ARCHITECTURES, Architecture
from csr_attention.engines.fused.gather import engine as gather
from csr_attention.engines.fused.gather import lines, shapes
from csr_attention.engines.fused.tile import ends, lister, orders, positions, schedule, sources, survey
from csr_attention.engines.fused.tile.builds import LATENT, BackEnd, Layout
from csr_attention.engines.fused.tile.plan import CondensedPlan, ListedPlan, MarkedPlan, Plan
from csr_attention.engines.fused.variants import Pass, Variant, variant_of
from csr_attention.engines.staged import row_products, warp_softmax
from csr_attention.pattern.storage import cuda as indices
from csr_attention.pattern.storage import few_edges, radix, tables
from csr_attention.runtime.compiler import SOURCES, target_for
from csr_attention.runtime.launch import Kernel

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
HOPPER, SMALLEST, OLDEST = "sm_90a", "sm_86", "sm_75"
HOT_DIMS = (32, 64, 128)
ENDS = "start_rows", "finish_rows"
SCORE_OPTIONS = "masks bias dropout"


class Build(NamedTuple):
    kernel: Kernel
    architecture: str = HOPPER
    is_hot: bool = False

    def __str__(self) -> str:
        defines = [f"{name}={value}" for name, value in self.kernel.defines.items() if value and name != "PASS"]
        return " ".join([self.kernel.name, self.architecture, *defines])


class Outcome(NamedTuple):
    build: Build
    registers: int = 0
    spilled_bytes: int = 0
    is_serialised: bool = False
    error: str | None = None

    @property
    def remarks(self) -> list[str]:
        spills = [f"spills {self.spilled_bytes} bytes"] if self.spilled_bytes else []
        return [self.error] if self.error else spills + ["serialises wgmma"] * self.is_serialised

    @property
    def has_failed(self) -> bool:
        return self.error is not None or (self.build.is_hot and bool(self.remarks))


def targets() -> dict[str, Architecture]:
    return {target_for(capability): architecture for capability, architecture in ARCHITECTURES.items()}


def with_features(dtype: torch.dtype, key_dim: int, value_dim: int, features: str, *, groups: bool = False) -> Variant:
    return Variant(dtype, key_dim, value_dim, frozenset(features.split()), groups)


def with_options(dtype: torch.dtype, key_dim: int, value_dim: int, **options: Any) -> Variant:
    """That of a backward, for a call with eight heads and one entry."""
    key, value = (torch.empty(1, 8, 1, dim, dtype=dtype) for dim in (key_dim, value_dim))
    call = check_call(key, key, value, Pattern.from_dense(torch.ones(1, 1) > 0), None, None, in_use(**options))
    return variant_of(call, learns=True)


SLOPES, TABLE = torch.ones(8), torch.ones(8, 32, requires_grad=True)
SCORE_MODS = {
    "alibi": lambda s, b, h, i, j: s + SLOPES[h] * (j - i),
    "softcap": lambda s, b, h, i, j: 50 * torch.tanh(s / 50),
    "relative": lambda s, b, h, i, j: s + TABLE[h, (j - i).clamp(-16, 15)],
}


ATTENTION = torch.ones(8, 32, requires_grad=True)
GAT = {"product_mod": lambda q, k, e, h, d: q + k, "score_mod": lambda s, b, h, i, j: leaky_relu(s, 0.2)}
GATV2 = {"product_mod": lambda q, k, e, h, d: ATTENTION[h, d] * leaky_relu(q + k + e, 0.2)}


def with_projection(dtype: torch.dtype, dim: int, features: int, *keywords: str, **options: Any) -> Variant:
    projection = EdgeProjection(torch.ones(1, features, dtype=dtype), torch.ones(8 * dim, features, dtype=dtype))
    return with_options(dtype, dim, dim, **dict.fromkeys(keywords, projection), **options)


class Step(NamedTuple):
    """The tile kernels of one training step."""

    variant: Variant
    plan: type[Plan] = CondensedPlan
    tall: bool = False
    pack: int = 1
    scatter: bool = False
    value_is_key: bool = False
    indirect: bool = False

    def kernels(self, back_end: BackEnd) -> Iterator[Kernel]:
        """At each height of a tall window."""
        variant, plan, tall, pack, scatter, value_is_key, indirect = self
        layout = Layout(plan, pack=pack, value_is_key=value_is_key, indirect=indirect)
        if plan is ListedPlan:
            yield back_end.build(Pass.FORWARD, variant, layout._replace(format=MarkedPlan)).kernel
            yield back_end.build(Pass.KEY, variant._replace(groups=True), layout._replace(scatter=True)).kernel
            yield from (ends.kernel(name, variant, relays=False) for name in ENDS)
            return
        most = back_end.most_bands(variant) if tall else (1, 1)
        for bands in {most[0], min(most)}:
            yield back_end.build(Pass.FORWARD, variant, layout._replace(bands=bands)).kernel
            yield back_end.build(Pass.QUERY, variant, layout._replace(bands=bands, scatter=scatter)).kernel
        if not scatter:
            layout = layout._replace(bands=min(most), pack=1)
            yield back_end.build(Pass.KEY, variant._replace(groups=pack > 1), layout).kernel
        if plan is MarkedPlan and tall and back_end.can_relay(variant):
            for relay in (layout._replace(relays=True), layout._replace(relays=True, slides=True)):
                yield back_end.build(Pass.KEY, variant._replace(groups=pack > 1), relay).kernel
            yield from (ends.kernel(name, variant, relays=True) for name in ENDS)


def plain(dim: int, value_dim: int | None = None, dtype: torch.dtype = BF16) -> Variant:
    return Variant(dtype, dim, value_dim or dim)


HOTTEST_STEPS = [
    Step(plain(64)),
    Step(plain(128), MarkedPlan, tall=True),
    Step(plain(256), MarkedPlan, tall=True, pack=2),
    Step(plain(192, 128), tall=True),
    Step(plain(64, dtype=F32), MarkedPlan, tall=True),
    Step(plain(128), pack=16, scatter=True),
]
HOT_STEPS = [
    *HOTTEST_STEPS,
    *(Step(plain(dim, dtype=F16), tall=tall) for dim in HOT_DIMS for tall in (False, True)),
    *(Step(plain(dim), MarkedPlan, tall=dim == 64) for dim in (64, 128)),
    Step(plain(*LATENT), pack=64, scatter=True, value_is_key=True),
    Step(plain(128), ListedPlan, pack=16),
    Step(with_options(BF16, 128, 128, score_mod=SCORE_MODS["alibi"]), MarkedPlan, tall=True),
]
OTHER_STEPS = [
    Step(with_options(BF16, 128, 128, score_mod=SCORE_MODS["softcap"]), MarkedPlan, tall=True),
    Step(with_options(BF16, 128, 128, score_mod=SCORE_MODS["relative"]), MarkedPlan, tall=True),
    Step(with_options(F16, 64, 64, score_mod=SCORE_MODS["relative"], sink_logits=SLOPES), pack=16, scatter=True),
    Step(with_options(F16, 64, 64, score_mod=SCORE_MODS["alibi"]), ListedPlan, pack=16),
    Step(with_features(BF16, 128, 128, "masks"), ListedPlan, pack=16),
    Step(with_features(F16, 24, 40, "masks"), ListedPlan, pack=8),
    Step(with_features(F16, 32, 32, SCORE_OPTIONS), MarkedPlan),
    Step(with_features(BF16, 128, 128, "masks"), MarkedPlan, tall=True, pack=4),
    Step(with_features(F16, 64, 64, "bias"), tall=True, pack=2),
    *(Step(with_features(BF16, 64, 64, "bias"), indirect=indirect) for indirect in (False, True)),
    Step(with_features(BF16, 128, 128, SCORE_OPTIONS), tall=True),
    Step(with_features(F16, 8, 8, "dropout"), tall=True, pack=32),
    Step(plain(72, 24)),
    Step(plain(32, 256, F16), tall=True),
    Step(with_features(BF16, 256, 256, SCORE_OPTIONS), MarkedPlan, tall=True),
    Step(with_features(F32, 128, 128, SCORE_OPTIONS), MarkedPlan, tall=True),
    Step(with_features(F32, 20, 4, "masks")),
    Step(with_features(F16, 24, 40, SCORE_OPTIONS), pack=8, scatter=True),
    Step(with_features(F16, *LATENT, SCORE_OPTIONS), MarkedPlan, pack=16, scatter=True),
]


def tile_builds() -> Iterator[Build]:
    """Everything for Hopper, and for the least shared memory. The other generations get the hottest steps."""
    for target, architecture in targets().items():
        for step in [*HOT_STEPS, *OTHER_STEPS] if target in (HOPPER, SMALLEST) else HOTTEST_STEPS:
            if architecture.serves(step.variant):
                kernels = step.kernels(architecture.back_end(step.variant))
                yield from (Build(kernel, target, is_hot=step in HOT_STEPS) for kernel in kernels)


def gather_kernels(variants: Iterable[Variant], reading: lines.Reading = "Entries") -> list[Kernel]:
    """Only the key pass knows of groups, and reads marks."""
    steps = itertools.product(variants, [Pass.KEY] if reading == "Marks" else Pass)
    return [gather.kernel(which, v._replace(groups=v.groups and which == Pass.KEY), reading)[0] for v, which in steps]


def gather_builds() -> Iterator[Build]:
    hot = gather_kernels(Variant(dtype, dim, dim) for dtype in (F32, F16, BF16) for dim in HOT_DIMS)
    hot += gather_kernels([with_options(BF16, 64, 64, score_mod=SCORE_MODS["alibi"])])
    learnt = with_options(F32, 32, 32, score_mod=SCORE_MODS["relative"], sink_logits=SLOPES)
    others = gather_kernels([learnt._replace(groups=True, sums_exactly=True)])
    for reading in ("Runs", "Marks"):
        hot += gather_kernels([Variant(F32, 64, 64)], reading)
        others += gather_kernels([with_features(F16, 64, 64, f"{SCORE_OPTIONS} edge_key", groups=True)], reading)
    others += gather_kernels(
        [
            with_features(F32, 4, 4, "masks"),
            with_features(F32, 24, 40, f"{SCORE_OPTIONS} edge_key edge_value", groups=True),
            with_features(F32, 576, 576, "edge_value"),
            with_features(F16, 64, 64, "bias edge_key"),
            with_features(BF16, 72, 24, SCORE_OPTIONS),
            Variant(BF16, 512, 256, groups=True),
        ]
    )
    for target in targets():
        is_thorough = target in (HOPPER, OLDEST)
        yield from (Build(kernel, target, True) for kernel in (hot if is_thorough else gather_kernels([plain(64)])))
        yield from (Build(kernel, target) for kernel in others if is_thorough)


def graph_builds() -> Iterator[Build]:
    """The layers of graph models, with the kernels around their passes."""
    hot = [
        *(with_options(dtype, 1, 32, **GAT) for dtype in (F32, BF16)),
        *(with_options(dtype, 32, 32, **GATV2)._replace(key_holds_value=True) for dtype in (F32, BF16)),
        with_projection(BF16, 64, 11, "edge_key", "edge_value"),
        with_projection(F32, 16, 16, "edge_key", "edge_value"),
    ]
    others = [
        with_projection(BF16, 32, 5, "edge_key", "edge_value", **GATV2)._replace(sums_exactly=True),
        with_projection(F16, 20, 150, "edge_value", dropout_p=0.1)._replace(groups=True),
    ]
    for target, variant in [*itertools.product([HOPPER], hot + others), *itertools.product([OLDEST], hot[1::2])]:
        by_tensor_cores = any(variant.projected) and shapes.suits_tensor_cores(variant) and target != OLDEST
        kernels = gather_kernels([variant._replace(by_tensor_cores=by_tensor_cores)])
        if count := max(variant.projected):
            names = "sum_turned_weights", "sum_spelled_weights", "sum_feature_gradients"
            kernels += [projections.gradient_kernel(name, variant, not variant.projected[0]) for name in names]
            kernels.append(projections.layout_kernel(variant.dtype, variant.key_dim, count))
        yield from (Build(kernel, target, variant in hot and target == HOPPER) for kernel in kernels)


def small_builds() -> Iterator[Build]:
    """The staged engine's softmax, and the kernels that prepare patterns."""
    index_types = (torch.int32, torch.int64)
    table_types = [("keys", torch.int64), ("blocks", torch.int32), ("ranges", torch.int64)]
    ordering = orders.SAMPLE_DISTANCES, orders.FIND_GRID, orders.MIN_HASH, orders.SAMPLE_ORDERS, orders.SETTLE_ORDER
    surveying = survey.SAMPLE_HEIGHTS, survey.COUNT_BANDS, survey.SUM_WINDOWS
    portable = [
        *(warp_softmax.kernel("softmax_forward", F32, 8, has_masks) for has_masks in (False, True)),
        warp_softmax.kernel("softmax_forward", torch.float64, 32, True),
        warp_softmax.kernel("softmax_backward", F32, 32, False),
        warp_softmax.kernel("softmax_backward", torch.float64, 8, False),
        *(indices.check_kernel(*pair) for pair in itertools.product(index_types, repeat=2)),
        *(indices.CHECK_EDGES, indices.GIVE_VERDICT, indices.FIND_REPEATS),
        *(radix.COUNT_DIGITS, radix.MOVE_ENTRIES, radix.FINISH_TRANSPOSE),
        few_edges.SORT_EDGES,
        *(tables.kernel(name, kind, dtype) for name in ("sort_lines", "pack_lines") for kind, dtype in table_types),
        *(row_products.kernel(name, dtype) for name in ("sample", "combine") for dtype in (F32, torch.float64)),
        *(totals.CLEAR_TOTALS, totals.ROUND_TOTAL, totals.SUM_SINK_TERMS),
        *(lines.MEASURE_LINES, lines.CUT_LONG_LINES, lister.LIST_ROWS),
        *(positions.FIND_COLUMN_WORDS, positions.LIST_THIN_TILES),
        *(sources.write_tiles(source) for source in (*sources.ROW_SOURCES, sources.SlotSource)),
        *(sources.COUNT_KEYS, sources.SUM_COUNTS, sources.PLACE_SLOTS, sources.FIND_MIDDLES, schedule.SCHEDULE),
        *(kernel for by_source in (*ordering, *surveying) for kernel in by_source.values()),
        *(marks.MARK_ROWS, marks.MARK_FEW_LINES, marks.MARK_KEYS, marks.NUMBER_TILES, marks.WRITE_BITS),
    ]
    return itertools.starmap(Build, itertools.product(portable, targets()))


def uncovered(builds: Sequence[Build]) -> list[str]:
    """The source files and kernels that no build reaches."""
    reached = {(build.kernel.source, build.kernel.name) for build in builds}
    missing = []
    for path in sorted(SOURCES.rglob("*.cu")):
        source = path.relative_to(SOURCES).as_posix()
        names = re.findall(r'extern "C" __global__ void\s+(?:__launch_bounds__.*?\)\s+)?(\w+)\(', path.read_text())
        missing += [f"{name} in {source}" for name in names if (source, name) not in reached]
        if not names or len(names) != path.read_text().count("__global__"):
            missing.append(f'{source}, whose kernels do not all read `extern "C" __global__ void`')
    return missing


def compile_build(build: Build) -> Outcome:
    kernel = build.kernel
    try:
        _ = kernel.parameters
        log = kernel.compile(build.architecture).log
    except (RuntimeError, TypeError) as error:
        return Outcome(build, error=str(error))
    report = re.search(rf"properties for {kernel.name}\n.*?(\d+) bytes spill stores.*\n.*Used (\d+) registers(.*)", log)
    if report is None:
        return Outcome(build, error=f"is missing from the compiler's report:\n{log}")
    static = re.search(r"(\d+) bytes smem", report[3])
    if (shared := kernel.shared_bytes + int(static[1] if static else 0)) > targets()[build.architecture].shared_bytes:
        return Outcome(build, error=f"needs {shared} bytes of shared memory, which is too much")
    return Outcome(build, int(report[2]), int(report[1]), re.search("wgmma.*serialized", log) is not None)


def table(outcomes: Iterable[Outcome]) -> str:
    by_source = defaultdict(list)
    for outcome in outcomes:
        by_source[outcome.build.kernel.source].append(outcome)
    rows: list[tuple[str | int, ...]] = [("source", "builds", "hot", "registers", "spilling", "serialised", "failed")]
    for source, group in sorted(by_source.items()):
        flags = [(o.build.is_hot, o.spilled_bytes > 0, o.is_serialised, o.has_failed) for o in group]
        hot, *faults = map(sum, zip(*flags))
        rows.append((source, len(group), hot, max(o.registers for o in group), *faults))
    return "\n".join(f"{source:<22}" + "".join(f"{cell:>11}" for cell in cells) for source, *cells in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="compile only kernels with this in their name")
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--verbose", action="store_true", help="also list what spills outside the hot variants")
    args = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # a hit in the driver's cache would come without a report

    builds = [*tile_builds(), *gather_builds(), *graph_builds(), *small_builds()]
    chosen = [build for build in builds if args.only in build.kernel.name]
    if not chosen:
        parser.error(f"no kernel has {args.only!r} in its name")
    with ThreadPoolExecutor(args.jobs or os.cpu_count()) as pool:
        outcomes = list(pool.map(compile_build, chosen))

    print(table(outcomes))
    for outcome in outcomes:
        if outcome.has_failed or (args.verbose and outcome.remarks):
            print(f"{'FAILED' if outcome.has_failed else 'note'}: {outcome.build}: {', '.join(outcome.remarks)}")
    missing = uncovered(builds)
    for name in missing:
        print(f"FAILED: no build covers {name}")
    return int(bool(missing) or any(outcome.has_failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
