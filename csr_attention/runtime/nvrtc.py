"""One compilation, as a program of its own: a pickled request comes in, and a pickled answer goes out.

While NVRTC parses, it takes over its process's SIGINT and SIGTERM, and answers them by exiting. So it must not run in
the caller's. This file imports only the standard library, which lets it start in milliseconds.
"""

import ctypes
import pickle
import sys
from collections.abc import Sequence
from typing import Any


def compile_program(
    library: str, name: bytes, text: bytes, headers: dict[bytes, bytes], options: Sequence[bytes], form: str
) -> tuple[bytes | None, str]:
    """The code as "CUBIN" or "PTX", or None if the text does not compile; and the compiler's log."""
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        _check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)))
        result = ctypes.create_string_buffer(size.value)
        _check(getattr(nvrtc, f"nvrtcGet{what}")(program, result))
        return result.raw

    texts, names = _strings(list(headers.values())), _strings(list(headers))
    _check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, len(headers), texts, names))
    has_failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    return None if has_failed else fetch(form), fetch("ProgramLog")[:-1].decode()


def _strings(values: Sequence[bytes]) -> Any:
    return (ctypes.c_char_p * len(values))(*values)


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"NVRTC returned status {status}")


if __name__ == "__main__":
    pickle.dump(compile_program(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
