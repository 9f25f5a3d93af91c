"""The disk cache of compiled kernels, and what is said when a GPU package is missing. No GPU is needed."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

from csr_attention.runtime import compiler, launch
from csr_attention.runtime.dependencies import require

ROOT = Path(__file__).resolve().parents[2]
KERNEL = ("gather/pieces.cu", {}, "sm_80")


def forget():
    """What a new process would not know."""
    for function in (compiler.sources, compiler._toolchain_digest, require):
        function.cache_clear()


@pytest.fixture(autouse=True)
def fresh():
    forget()
    yield
    forget()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache directory that does not exist yet."""
    try:
        compiler._toolchain_digest()
    except ImportError:
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("CSR_ATTENTION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The arguments of every compilation."""
    calls, original = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *args: calls.append(args) or original(*args))
    return calls


def holds_the_kernel(path):
    contents = path.read_bytes()
    return contents.startswith(b"\x7fELF") and b"cut_long_lines" in contents and compiler._is_intact(path)


def test_a_kernel_is_compiled_once(cache, compiled):
    path = compiler.compiled_file(*KERNEL)
    forget()
    assert compiler.compiled_file(*KERNEL) == path and holds_the_kernel(path)
    assert compiled == [(*KERNEL, "")] and list(cache.iterdir()) == [path]


def test_each_source_variant_and_architecture_has_its_own_file(cache):
    others = [
        ("plan/schedule.cu", {}, "sm_80"),
        (KERNEL[0], {}, "sm_90a"),
        *((KERNEL[0], {"X": x}, "sm_80") for x in (0, 1)),
    ]
    assert len({compiler.compiled_file(*kernel) for kernel in [KERNEL, *others]}) == 5


def test_processes_that_compile_at_once_share_the_cache(cache):
    script = """
from csr_attention.runtime import compiler
print("ready", flush=True)
input()
for variant in range(4):
    path = compiler.compiled_file("gather/pieces.cu", {"VARIANT": variant}, "sm_80")
    assert all(compiler._is_intact(path) for _ in range(200))
    print(path)
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen([sys.executable, "-c", script], **options)) for _ in range(2)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 2 and len(set(outputs)) == 1
    files = sorted(cache.iterdir())
    assert files == sorted(map(Path, outputs[0].splitlines())) and len(files) == 4 and all(map(holds_the_kernel, files))


DAMAGES = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "a byte short": lambda data: data[:-1],
    "a bit flipped": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "zeroed": lambda data: bytes(len(data)),
    "extended": lambda data: data + b"\n",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_compiled_again(cache, compiled, damage):
    path = compiler.compiled_file(*KERNEL)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert compiler.compiled_file(*KERNEL) == path and holds_the_kernel(path) and len(compiled) == 2


def test_an_unwritable_cache_is_survived(cache, monkeypatch):
    cache.write_text("a regular file, under which not even root can write")
    monkeypatch.setenv("CSR_ATTENTION_CACHE", str(cache / "kernels"))
    with pytest.warns(UserWarning, match="cannot write to its kernel cache.*CSR_ATTENTION_CACHE") as caught:
        assert all(holds_the_kernel(compiler.compiled_file(KERNEL[0], {"X": x}, "sm_80")) for x in (0, 1))
    assert len(caught) == 1 and cache.read_text().startswith("a regular file")


def test_a_directory_in_a_files_place_is_survived(cache):
    path = compiler.compiled_file(*KERNEL)
    path.unlink()
    path.mkdir()
    with pytest.warns(UserWarning, match="cannot write"):
        assert holds_the_kernel(compiler.compiled_file(*KERNEL)) and list(cache.iterdir()) == [path]


def test_the_key_follows_the_text_of_headers_and_not_their_place(cache, tmp_path, monkeypatch):
    before = compiler.compiled_file(*KERNEL)
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "kernels"))
    forget()
    assert compiler.compiled_file(*KERNEL) == before

    header = compiler.SOURCES / "common/base.cuh"  # which the kernel includes through another header
    header.write_text(header.read_text() + 'extern "C" __global__ void newly_added() {}\n')
    forget()
    after = compiler.compiled_file(*KERNEL)
    assert after != before and b"newly_added" in after.read_bytes()


def test_the_key_follows_patch_releases_of_nvrtc(tmp_path, monkeypatch):
    """They report one version, and may even be of one size."""
    digests = set()
    for place, build in [("first", b"build 1"), ("copy", b"build 1"), ("second", b"build 2")]:
        library = tmp_path / place
        library.write_bytes(b"\x7fELF" + build + bytes(100_000))
        monkeypatch.setattr(compiler, "_library", library.as_posix)
        forget()
        digests.add(compiler._toolchain_digest())
    assert len(digests) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "terminate"])
def test_a_signal_during_a_compilation_reaches_python_and_leaves_the_compiler_working(cache, number):
    previous = signal.signal(number, signal.default_int_handler)
    try:
        for delay in (0.002, 0.01, 0.025, 0.05):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, os.kill, (os.getpid(), number)).start()
                for variant in itertools.count():
                    compiler.compiled_file(KERNEL[0], {"VARIANT": variant}, "sm_80")
    finally:
        signal.signal(number, previous)
    assert holds_the_kernel(compiler.compiled_file(*KERNEL))


def test_a_compile_error_shows_the_log_and_leaves_no_file(cache):
    with pytest.raises(RuntimeError, match="(?s)could not compile pattern/indices.cu.*no_such_type"):
        compiler.compiled_file("pattern/indices.cu", {"OFFSET_TYPE": "no_such_type"}, "sm_80")
    assert not list(cache.glob("*"))


def test_where_the_cache_lies(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    assert compiler.cache_directory() == tmp_path / ".cache" / "csr_attention"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "caches")
    assert compiler.cache_directory() == tmp_path / "caches" / "csr_attention"
    os.environ["CSR_ATTENTION_CACHE"] = str(tmp_path / "own")
    assert compiler.cache_directory() == tmp_path / "own"
    for typed in ("~/kernels", "$HOME/kernels", "${HOME}/kernels"):
        os.environ["CSR_ATTENTION_CACHE"] = typed
        assert compiler.cache_directory() == tmp_path / "kernels"
    os.environ.update(CSR_ATTENTION_CACHE="", XDG_CACHE_HOME="~/caches")
    assert compiler.cache_directory() == tmp_path / "caches" / "csr_attention"


@pytest.mark.parametrize("cuda, extra", [("12.8", "cuda12"), ("13.0", "cuda13")])
@pytest.mark.parametrize("cupy", [None, types.SimpleNamespace(__version__="13.6.0")], ids=["missing", "old"])
def test_without_cupy_the_error_says_what_to_install(monkeypatch, cupy, cuda, extra):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ImportError, match=rf"(?i)needs cupy.*pip install .*\[{extra}\]"):
        launch.to_cupy(torch.ones(1))


def test_without_nvrtc_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(ImportError, match="nvrtc.*pip install"):
        compiler.compiled_file(*KERNEL)


def test_kernels_compile_side_by_side_once_for_each_file_and_fail_on_the_callers_thread(monkeypatch):
    all_started, files = threading.Barrier(2, timeout=30), []

    def compiled_file(source, *_):
        if source == "wrong.cu":
            raise RuntimeError("could not compile")
        all_started.wait()
        files.append(source)
        return source

    module = types.SimpleNamespace(
        get_function=lambda name: types.SimpleNamespace(kernel=types.SimpleNamespace(ptr=name))
    )
    monkeypatch.setattr(launch, "compiled_file", compiled_file)
    monkeypatch.setattr(launch, "require", lambda name: types.SimpleNamespace(RawModule=lambda path: module))
    monkeypatch.setattr(launch, "describe", lambda device: types.SimpleNamespace(target="sm_80"))
    monkeypatch.setattr(launch, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(launch, "enter_context", lambda index: None)
    kernels = [launch.Kernel(f"{name[0]}.cu", name, {}) for name in ("a1", "a2", "b1")]
    launch.load_together(kernels, torch.device("cuda", 0))
    assert sorted(files) == ["a.cu", "b.cu"] and [kernel.handles[0] for kernel in kernels] == ["a1", "a2", "b1"]
    with pytest.raises(RuntimeError, match="could not compile"):
        launch.load_together([*kernels, launch.Kernel("wrong.cu", "c", {})], torch.device("cuda", 0))
