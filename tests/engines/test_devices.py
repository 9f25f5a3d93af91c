"""The choice on the CPU, and devices that have none of the package's kernels."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from problems import EVERY_OPTION, F64, Target, Variant, make_counts, make_problem

from csr_attention import explain, patterns
from csr_attention.engines.chunked import engine as chunked
from csr_attention.engines.chunked import plan
from csr_attention.engines.staged import engine as staged
from csr_attention.engines.staged import plain, products
from csr_attention.runtime import gpus


def explained(pattern, heads=8):
    query = torch.zeros(()).expand(1, heads, pattern.shape[2], 64)
    return explain(query, query, query, pattern)


@pytest.mark.parametrize(
    "build, heads, engine",
    [
        (lambda: patterns.window(4096, 255), 8, "chunked"),
        (lambda: patterns.window(262_144, 511), 1, "chunked"),
        (lambda: patterns.documents([1024] * 4, causal=True), 8, "chunked"),
        (lambda: patterns.random(1024, 400), 64, "chunked"),
        (lambda: patterns.random(4096, 16), 8, "staged"),
        (lambda: patterns.window(4096, 3), 8, "staged"),
        (lambda: patterns.full(32), 8, "staged"),
    ],
    ids=["window", "long window", "documents", "larger than a mask", "random", "narrow", "tiny"],
)
def test_the_cpu_chooses_by_cost_without_a_plan(monkeypatch, build, heads, engine):
    monkeypatch.setattr(plan, "_chunks", lambda *_: pytest.fail("planned"))
    pattern = build()
    held = pattern.nbytes
    assert explained(pattern, heads).engine == engine and pattern.nbytes == held


@pytest.fixture
def forget_devices():
    def forget():
        gpus.runs_kernels.cache_clear()
        gpus._warn_of_missing_extra.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize(
    "name, cuda, capability, refusal",
    [
        ("cuda:0", "13.0", (7, 5), None),
        ("cuda:0", "12.8", (7, 0), "7.5 or more"),
        ("cuda:0", None, (9, 0), "NVIDIA"),
        ("mps", None, None, "CUDA tensors"),
        ("xpu:0", None, None, "CUDA tensors"),
    ],
)
def test_which_hardware_runs_kernels(monkeypatch, forget_devices, name, cuda, capability, refusal):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(gpus, "describe", lambda device: gpus.Gpu(capability, 100, 1 << 22))
    monkeypatch.setattr(gpus, "missing_extra", lambda: None)
    found = gpus.kernel_refusal(torch.device(name))
    assert gpus.runs_kernels(torch.device(name)) == (refusal is None)
    assert refusal in found if refusal else found is None


def test_a_missing_extra_warns_once_for_all_gpus(monkeypatch, forget_devices):
    monkeypatch.setattr(gpus, "hardware_refusal", lambda device: None)
    monkeypatch.setattr(gpus, "missing_extra", lambda: "install the extra")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(gpus.runs_kernels(torch.device("cuda", index)) for index in (0, 1, 0))
    assert ["install the extra" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("runs_kernels, engine", [(False, "chunked"), (True, "staged")])
def test_off_the_cpu_only_kernels_are_preferred_to_chunked(monkeypatch, runs_kernels, engine):
    tiny, thin = patterns.full(4), patterns.random(4096, 4)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(chunked, "runs_kernels", lambda device: runs_kernels)
    assert explained(tiny).engine == explained(thin).engine == engine


@pytest.mark.parametrize("options", ["", EVERY_OPTION], ids=["plain", "options"])
def test_the_plain_stages(monkeypatch, device, options):
    for name in ("cpu", "cuda"):
        monkeypatch.setattr(products, name, plain)
    monkeypatch.setattr(plain, "GATHERED", 1000)
    counts = make_counts("repeats", 40, 30, 2, 2)
    problem = make_problem(Variant(F64, 5, 3, options), counts, device, heads=4, kv_heads=2, shuffle=True)
    Target(device, "staged").check(problem)
    if options:
        clean, hidden = Target(device, "staged").run(problem), ~problem.arguments["key_padding_mask"]
        problem.arguments["value"].masked_fill_(hidden[:, None, :, None], torch.nan)
        torch.testing.assert_close(Target(device, "staged").run(problem), clean)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, F64], ids=str)
def test_the_cpus_stages_head_by_head(monkeypatch, dtype):
    monkeypatch.setattr(staged.by_head, "FEWEST_ENTRIES", 1)
    counts = make_counts("repeats", 40, 70, 2, 3)
    counts[1, 1] = 0
    problem = make_problem(Variant(dtype, 5, 3), counts, "cpu", heads=6, kv_heads=2, shuffle=True, padding=-1)
    target = Target("cpu", "staged")
    target.check(problem.laid_out(lambda: "node-major"))
    assert torch.equal(target.attend(**problem.arguments), target.run(problem)["out"])


def test_a_pattern_outlasts_inference_mode_head_by_head(monkeypatch):
    monkeypatch.setattr(staged.by_head, "FEWEST_ENTRIES", 1)
    problem, target = (
        make_problem(Variant(F64), make_counts("repeats", 40, 70), "cpu", heads=2),
        Target("cpu", "staged"),
    )
    with torch.inference_mode():
        target.attend(**problem.arguments | {name: problem.arguments[name].clone() for name in ("query", "key")})
    target.check(problem)


WITHOUT_GPU_PACKAGES = """
import sys, torch
sys.modules.update(dict.fromkeys(["cupy", "cupy_backends", "cuda.bindings", "cuda.pathfinder", "triton"]))
sys.path.append("tests/support")
from problems import *
from csr_attention import *
from csr_attention import patterns

device = sys.argv[1]
for name, options, dtype in [("band", "", BF16), ("hubs", EVERY_OPTION, F32), ("repeats", SCORE_OPTIONS, F64)]:
    problem = make_problem(Variant(dtype, options=options), make_counts(name, 300, 300), device, heads=4, kv_heads=2)
    Target(device, "auto").check(problem)

x = torch.randn(1, 2, 12, 3, dtype=F64, device=device, requires_grad=True)
for pattern in patterns.window(12, 5, device=device), patterns.top_k(torch.randint(12, (12, 3), device=device)):
    out = sparse_attention(x, x, x, pattern)
    torch.testing.assert_close(spmm(softmax(sddmm(x, x, pattern), pattern, scale=3**-0.5), pattern, x), out)
    torch.testing.assert_close(spmm(attention_weights(x, x, pattern), pattern, x), out)
    assert torch.autograd.gradgradcheck(lambda x: sparse_attention(x, x, x, pattern), x, fast_mode=True)

def combined(device):
    edges = Pattern.from_edge_index(torch.tensor([[3, 0, 3, 7], [1, 5, 1, 2]], device=device), 12).with_self_loops()
    band = patterns.window(12, 5, device=device)
    joined = patterns.stack_heads([(edges | band).transpose(), band.transpose() - edges, edges.without_repeats()])
    return patterns.block_diagonal([joined[2:9], joined])

assert combined(device).equal(combined("cpu")) and combined("cpu").to(device).equal(combined("cpu"))
try:
    Pattern(torch.tensor([0, 1], device=device), torch.tensor([1], device=device))
    sys.exit("a wrong column was accepted")
except ValueError:
    pass
print(explain(x, x, x, pattern).engine)
"""


def test_everything_works_without_the_gpu_packages_and_cuda_names_the_extra_once(device):
    command = [sys.executable, "-W", "always", "-c", WITHOUT_GPU_PACKAGES, device]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.stdout.strip() == ("chunked" if device == "cuda" else "staged"), run.stderr
    assert run.stderr.count('pip install ".[cuda') == (device == "cuda"), run.stderr
