"""Compiles the sources in `kernels/` with NVRTC, and keeps the results on disk. It needs no GPU."""

import atexit
import functools
import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import nvrtc
from .dependencies import require


class Header(NamedTuple):
    """Generated source. As a macro's value it becomes the name of a file with this text, for `#include MACRO`."""

    text: str

    def __str__(self) -> str:
        return f"generated/{hashlib.sha256(self.text.encode()).hexdigest()[:32]}.cuh"


Defines = Mapping[str, int | str | Header]

_PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"  # wheel or checkout
_DIGEST_SIZE = hashlib.sha256().digest_size
_HEADER_BYTES = 1 << 16  # of a shared library, which hold its build id


class Compiled(NamedTuple):
    code: bytes  # a cubin, or PTX
    log: str  # for a cubin, with the registers and spills of each kernel


def target_for(capability: tuple[int, int], *, is_pretended: bool = False) -> str:
    """Machine code for just that GPU, or else the newest PTX that it runs, which the driver then compiles."""
    number, known = 10 * capability[0] + capability[1], known_architectures()
    if number in known and not is_pretended:
        return "sm_90a" if number == 90 else f"sm_{number}"  # `wgmma` needs the suffix
    return f"compute_{max(each for each in known if each <= number)}"


@functools.cache
def known_architectures() -> Sequence[int]:
    _library()
    return require("cuda.bindings.nvrtc").nvrtcGetSupportedArchs()[1]


def compile_source(source: str, defines: Defines, target: str, appendix: str = "") -> Compiled:
    """Compiles one `.cu` file, followed by `appendix`, for a target such as "sm_90a" or "compute_80"."""
    headers = {name.encode(): text for name, text in sources().items()}
    headers |= {str(value).encode(): value.text.encode() for value in defines.values() if isinstance(value, Header)}
    options = [option.encode() for option in _options(defines, target)]
    library, text = _library(), sources()[source] + appendix.encode()
    folders = [os.path.dirname(library), os.environ.get("LD_LIBRARY_PATH")]  # NVRTC opens its builtins by name
    answer = subprocess.run(
        [sys.executable, "-I", "-S", nvrtc.__file__],
        input=pickle.dumps((library, source.encode(), text, headers, options, _form(target))),
        env={**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))},
        capture_output=True,
        start_new_session=True,  # what a terminal's Ctrl-C means is for the caller to decide
    )
    code, log = pickle.loads(answer.stdout) if answer.returncode == 0 else (None, repr(answer))
    if code is None:
        raise RuntimeError(f"could not compile {source} with {dict(defines)}:\n{log}")
    return Compiled(code, log)


def compiled_file(source: str, defines: Defines, target: str, appendix: str = "") -> Path:
    """A file with the compiled source, from the cache if that holds an undamaged one."""
    key = repr((source, appendix, _options(defines, target), _toolchain_digest()))
    stem = source.removesuffix(".cu").replace("/", "-")
    name = f"{stem}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.{_form(target).lower()}"
    shared = cache_directory() / name
    if _is_intact(shared):
        return shared
    code = compile_source(source, defines, target, appendix).code
    try:
        return _write(shared, code)
    except OSError as error:
        return _write(_stand_in(shared.parent, error.strerror) / name, code)


def cache_directory() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "csr_attention")
    return Path(os.path.expanduser(os.path.expandvars(os.environ.get("CSR_ATTENTION_CACHE") or usual))).absolute()


def _form(target: str) -> str:
    return "CUBIN" if target.startswith("sm_") else "PTX"


def _options(defines: Defines, target: str) -> list[str]:
    macros = [f"-D{name}={_spelled(value)}" for name, value in sorted(defines.items())]
    return [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v", *macros]


def _spelled(value: int | str | Header) -> int | str:
    return f"<{value}>" if isinstance(value, Header) else value if isinstance(value, str) else int(value)


@functools.cache
def sources() -> dict[str, bytes]:
    """Every kernel source and header, by its path within `kernels/`."""
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in sorted(SOURCES.rglob("*.cu*"))}


def _library() -> str:
    """The path of the NVRTC that NVIDIA's bindings load."""
    try:
        require("cuda.bindings.nvrtc").nvrtcVersion()
        return require("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
    except RuntimeError as error:
        raise ImportError(f"csr_attention could not load NVRTC ({error}); pip install nvidia-cuda-nvrtc") from error


@functools.cache
def _toolchain_digest() -> str:
    """Changes with any kernel source or header, and with NVRTC's build: its version leaves out patch releases."""
    with open(_library(), "rb") as library:
        build = library.read(_HEADER_BYTES), library.seek(0, os.SEEK_END)
    return hashlib.sha256(repr((build, sources())).encode()).hexdigest()


def _is_intact(path: Path) -> bool:
    try:
        contents = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-_DIGEST_SIZE]).digest() == contents[-_DIGEST_SIZE:]


def _write(path: Path, code: bytes) -> Path:
    """Appends a checksum, which the driver ignores, and renames into place so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(code + hashlib.sha256(code).digest())
        draft.replace(path)
    return path


@functools.cache
def _stand_in(cache: Path, reason: str | None) -> Path:
    """A directory that lasts as long as the process, in place of a cache that cannot be written."""
    warnings.warn(
        f"csr_attention cannot write to its kernel cache {cache} ({reason}), so every process compiles the kernels "
        "again; set CSR_ATTENTION_CACHE to a writable directory",
        stacklevel=1,
    )
    directory = tempfile.mkdtemp(prefix="csr_attention-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
