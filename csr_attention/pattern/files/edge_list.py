"""Edge lists as people save them: a source and a target on each line, after any title, header and comments."""

import csv
import io
import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..checks import MAX_SIZE
from ..conversions import from_edge_index
from ..storage.entries import Entries
from .options import Options

_SOURCE = re.compile(r"(node)?(source|src|from|key|sender)(node)?(id|index)?")
_TARGET = re.compile(r"(node)?(target|tgt|dst|dest|destination|to|query|receiver)(node)?(id|index)?")
_VALUE = re.compile(r"(edge)?(w|weight|value|cost|count|distance|rating)s?")
_NUMBER = re.compile(r"[-+]?\.?[0-9][0-9.]*(e[-+]?[0-9]+)?", re.IGNORECASE)
# 12, 12.0, R's 1e+05, and all the digits that numpy.savetxt writes.
# Not 12.000, which may be twelve thousand, nor 1.23457E+06, which a spreadsheet has rounded.
_NODE = re.compile(r"\+?[0-9]{1,30}(\.0{0,2}|\.0{4,}|(\.[0-9]{9,})?e\+[0-9]{2})?")
# A spreadsheet's #N/A, #REF! or #### in the first column is a damaged edge, not a comment.
_COMMENT = re.compile(r'[ \t"]*(?!#N/A|#[A-Z/0]+[!?]|#{3,}"?[,;\t]"?[0-9])(#|%|//)+')
_REMARK = re.compile(r"""("[^"]*")|(?<=\s)(?:#|//|\{).*""")  # `{` starts NetworkX's edge attributes
_DELIMITER = re.compile(r'(?:"[^"]*"|[^",;|\t])*([,;|\t])')
_MOST_TITLES = 100
_NAME_THEM = "put a header above the edges that names the columns source and target"


class _Line(NamedTuple):
    number: int
    text: str
    fields: list[str]
    is_comment: bool

    def __str__(self) -> str:
        return f"line {self.number} ({self.text.rstrip()[:80]!r})"

    @property
    def width(self) -> int:
        """The number of fields, without empty ones at the end."""
        return max((i + 1 for i, field in enumerate(self.fields) if field), default=0)

    def numbers(self) -> list[bool]:
        """Which words are numbers, however they are separated."""
        return [bool(_NUMBER.fullmatch(word)) for word in re.findall(r"""[^\s,;|"'()\[\]]+""", self.text)] or [False]


class _Table(NamedTuple):
    first: _Line  # the first edge
    source: int
    target: int
    width: int


def read(text: str, options: Options) -> tuple[Entries, Tensor]:
    """The entries, and each one's position among the file's edges."""
    table = _find_table(text)
    body = text.split("\n", table.first.number - 1)[-1]
    edges = _read_plain(body, table)
    if edges is None:
        edges = _read_lines(body, table)
    edges = edges - options.first_index

    def line_of(is_wrong: np.ndarray) -> _Line:
        wanted = int(is_wrong.argmax())
        return next(line for i, line in enumerate(_edge_lines(body, table)) if i == wanted)

    if edges.min() < 0:
        raise ValueError(f"{line_of(edges.min(1) < 0)} has a node below first_index={options.first_index}")
    nodes = int(edges.max()) + 1
    m = nodes if options.num_queries is None else options.num_queries
    n = m if options.num_keys is None else options.num_keys
    if options.num_queries is None and options.num_keys is not None:
        raise ValueError("an edge list takes num_keys only together with num_queries")
    if (is_outside := (edges[:, 0] >= n) | (edges[:, 1] >= m)).any():
        raise ValueError(f"{line_of(is_outside)} does not fit num_queries={m} targets and num_keys={n} sources")
    if not options.allows(m, n, len(edges)):
        options.check_claim(str(line_of(edges.max(1) == nodes - 1)), m, n, len(edges))
    return from_edge_index(torch.from_numpy(edges).T, m, n)


def _find_table(text: str) -> _Table:
    """Finds the first edge, and which columns hold its ends."""
    titles: list[_Line] = []
    comment = None
    for line in _lines(text, 1):
        if line.is_comment:
            comment = line
            continue
        if titles and (columns := _named_columns(titles[-1])) and any(line.numbers()):
            header = titles[-1]
            if _DELIMITER.match(header.text) or header.width == line.width or header.width == 2:  # else a sentence
                return _Table(line, *columns, header.width)
        if line.numbers()[:2] == [True, True]:
            return _unnamed_table(_check_titles(titles, line), comment, line)
        titles.append(line)
        if len(titles) > _MOST_TITLES:
            break
    example = f", and {titles[-1]} is not" if titles else ""
    raise ValueError(f"found no edges: an edge is two node numbers on a line{example}")


def _unnamed_table(header: _Line | None, comment: _Line | None, first: _Line) -> _Table:
    """With no header that names both ends, the last comment may; failing that, they are the first two columns."""
    if comment and not header and comment.width == first.width and (columns := _named_columns(comment)):
        return _Table(first, *columns, first.width)
    names = [_plain(field) for field in header.fields] if header else []
    if any(map(_TARGET.fullmatch, names[:1])) or any(map(_SOURCE.fullmatch, names[1:])):
        raise ValueError(f"{header} leaves the direction of the edges unclear; {_NAME_THEM}")
    if first.width > 3 or (header and first.width == 3 and not _VALUE.fullmatch(names[2])):
        raise ValueError(f"{first} has {first.width} columns, and it is unclear which are the edge; {_NAME_THEM}")
    return _Table(first, 0, 1, max(first.width, 2))


def _check_titles(titles: list[_Line], first: _Line) -> _Line | None:
    """Refuses to skip what may be a damaged edge. Returns the header, if there is one."""
    alike = [line for line in titles if line.width == first.width]
    for line in titles:
        numbers, is_numeral = line.numbers(), not any(map(str.isalpha, line.text)) and re.search(r"\d", line.text)
        is_suspect = numbers[0] or is_numeral or (len(numbers) <= first.width + 1 and any(numbers))
        if is_suspect or line in alike[1:]:
            raise ValueError(f"{line} is not an edge of two node numbers; correct it, or start it with # if a title")
    return alike[-1] if alike else None


def _named_columns(line: _Line) -> tuple[int, int] | None:
    names = [_plain(field) for field in line.fields]
    sources, targets = ([i for i, name in enumerate(names) if role.fullmatch(name)] for role in (_SOURCE, _TARGET))
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _read_plain(body: str, table: _Table) -> np.ndarray | None:
    """`[E, 2]`, quickly, from nothing but digits and one delimiter. None leaves the file to `_read_lines`."""
    delimiter = next((mark for mark in ",;\t" if mark in table.first.text), " ")
    if re.search(rf"[^0-9\n{delimiter}]", body):
        return None
    try:
        numbers = np.loadtxt(io.StringIO(body), np.int64, delimiter=delimiter, ndmin=2)
    except ValueError:
        return None
    is_sound = numbers.shape[1] == table.width and numbers.max() < MAX_SIZE
    return numbers[:, [table.source, table.target]] if is_sound else None


def _read_lines(body: str, table: _Table) -> np.ndarray:
    """`[E, 2]`, or an error that names the first wrong line."""
    nodes, least = array("q"), max(table.source + 1, table.target + 1, table.first.width)
    for line in _edge_lines(body, table):
        count = len(line.fields)
        if count > table.width and line.width > table.width:
            raise ValueError(f"{line} has {line.width} columns, but {table.width} were expected")
        if count < least:
            raise ValueError(f"{line} has {count} of the {least} columns expected")
        nodes.append(_node(line, table.source))
        nodes.append(_node(line, table.target))
    return np.frombuffer(nodes, np.int64).reshape(-1, 2)


def _node(line: _Line, column: int) -> int:
    field = line.fields[column]
    value = float(field) if _NODE.fullmatch(field) else -1.0
    if not (0 <= value < MAX_SIZE and value.is_integer()):
        raise ValueError(
            f"{line} has {field[:40]!r} for a node; nodes must be whole numbers from 0 to {MAX_SIZE - 1:,}, "
            "written in full and without thousands separators"
        )
    return int(value)


def _edge_lines(body: str, table: _Table) -> Iterator[_Line]:
    return (line for line in _lines(body, table.first.number) if not line.is_comment)


def _lines(text: str, first_number: int) -> Iterator[_Line]:
    """The lines that are not blank, split into fields."""
    for number, line in enumerate(io.StringIO(text), first_number):
        comment = _COMMENT.match(line)
        content = line[comment.end() :].lstrip() if comment else line
        if "#" in content or "/" in content or "{" in content:
            content = _REMARK.sub(r"\1", content)
        try:
            fields = _split(content.rstrip())
        except csv.Error:
            fields = [content]
        if any(fields):
            yield _Line(number, line, fields, comment is not None)


def _split(line: str) -> list[str]:
    """By the delimiter that comes first, or else by spaces."""
    found = _DELIMITER.match(line)
    if '"' in line:
        delimiter, line = (found[1], line) if found else (" ", line.lstrip())
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return [field.strip() for field in line.split(found[1])] if found else line.split()
