"""A file's bytes as lines of text."""

import codecs

from .options import READABLE

_LONGEST_LINE = 1_000_000
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def decoded(data: bytes) -> str:
    """Text with plain line ends. Only titles and comments go beyond ASCII, so a wrong guess at them does no harm."""
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8")
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ValueError(f"line {line} holds binary data; unpack any archive, and save text as UTF-8. {READABLE}")
    start = 0
    while len(text) - start > _LONGEST_LINE:
        if (end := text.rfind("\n", start, start + _LONGEST_LINE + 1)) < 0:
            raise ValueError(f"{quote(text, start)} is over the limit of {_LONGEST_LINE:,} characters. {READABLE}")
        start = end + 1
    return text.removesuffix("\x1a")


def quote(text: str, start: int) -> str:
    """The line that begins at `start`, for a message."""
    number, line = text.count("\n", 0, start) + 1, text[start : start + 80].partition("\n")[0]
    return f"line {number} ({line.strip()!r})"
