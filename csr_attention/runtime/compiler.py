"""Compiles the sources in `kernels/` with NVRTC, and keeps the results on disk. It needs no GPU."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .dependencies import require

Defines = Mapping[str, int | str]

_PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"  # wheel or checkout
_DIGEST_SIZE = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the registers and spills of each kernel


def compile_source(source: str, defines: Defines, architecture: str) -> Compiled:
    """Compiles one `.cu` file for an architecture such as "sm_90a"."""
    nvrtc = require("cuda.bindings.nvrtc")
    options = [option.encode() for option in _options(defines, architecture)]
    names, texts = zip(*((name.encode(), text) for name, text in _sources().items()))
    program = _unwrap(nvrtc.nvrtcCreateProgram(_sources()[source], source.encode(), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_unwrap(nvrtc.nvrtcGetProgramLogSize(program)))
        _unwrap(nvrtc.nvrtcGetProgramLog(program, log))
        if status != 0:
            raise RuntimeError(f"could not compile {source} with {dict(defines)}:\n{log[:-1].decode()}")
        cubin = bytearray(_unwrap(nvrtc.nvrtcGetCUBINSize(program)))
        _unwrap(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(bytes(cubin), log[:-1].decode())


def cubin_file(source: str, defines: Defines, architecture: str) -> Path:
    """A file with the compiled source, from the cache if that holds an undamaged one."""
    recipe = repr((source, _options(defines, architecture), _toolchain_digest()))
    name = f"{source.removesuffix('.cu').replace('/', '-')}-{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.cubin"
    shared = cache_directory() / name
    if _is_intact(shared):
        return shared
    cubin = compile_source(source, defines, architecture).cubin
    try:
        return _write(shared, cubin)
    except OSError:  # a read-only or full cache only costs time
        return _write(_private_directory() / name, cubin)


def cache_directory() -> Path:
    if chosen := os.environ.get("CSR_ATTENTION_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "csr_attention"


def _options(defines: Defines, architecture: str) -> list[str]:
    macros = [f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in sorted(defines.items())]
    return [f"-arch={architecture}", "-std=c++17", "--ptxas-options=-v", *macros]


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in sorted(SOURCES.rglob("*.cu*"))}


@functools.cache
def _toolchain_digest() -> str:
    """Changes with any kernel source or header, and with NVRTC's version."""
    try:
        version = require("cuda.bindings.nvrtc").nvrtcVersion()[1:]
    except RuntimeError as error:
        raise ImportError(f"csr_attention could not load NVRTC ({error}); pip install nvidia-cuda-nvrtc") from error
    return hashlib.sha256(repr((version, _sources())).encode()).hexdigest()


def _unwrap(result: tuple[Any, ...]) -> Any:
    """NVRTC's bindings return a status first, and never raise."""
    if result[0] != 0:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[-1]


def _is_intact(path: Path) -> bool:
    try:
        contents = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-_DIGEST_SIZE]).digest() == contents[-_DIGEST_SIZE:]


def _write(path: Path, cubin: bytes) -> Path:
    """Appends a checksum, which the driver ignores, and renames into place so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
        draft.replace(path)
    return path


@functools.cache
def _private_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="csr_attention-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
