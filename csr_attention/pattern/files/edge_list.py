"""Edge lists as people save them: a source and a target on each line, after any title, header and comments."""

import csv
import io
import re
from itertools import islice

import numpy as np

from ..checks import MAX_SIZE
from .edges import Edges
from .options import READABLE, Options, named_ends, words
from .text import quote

_VALUE = re.compile(r"(edge)?_?(w|weight|value|cost|count|distance|rating)s?")
_NUMBER = re.compile(r"[-+]?\.?[0-9][0-9.]*(e[-+]?[0-9]+)?", re.IGNORECASE)
# 12, 12.0, R's 1e+05 and all the digits of numpy.savetxt. Not 12.000, maybe twelve thousand, nor a rounded 1.23457E+06.
_NODE = r"\+?[0-9]{1,30}(?:|\.0{0,2}|\.0{4,}|e\+[0-9]{2}|\.[0-9]{9,}e\+[0-9]{2})"
# A spreadsheet's #N/A, #REF! or #### in the first column is a damaged edge, not a comment.
_COMMENT = re.compile(r'[ \t"]*(?!#N/A|#[A-Z/0]+[!?]|#{3,}"?[,;\t]"?[0-9])(#|%|//)+\s*')
_REMARK = re.compile(r"""("[^"]*")|(?<=\s)(?:#|//|\{).*""")  # `{` starts NetworkX's edge attributes
_KONECT = re.compile(r"^%[ \t]*(sym|asym|bip)([ \t]+[\w-]+)?[ \t]*$", re.MULTILINE)


class _Line:
    """Split by the delimiter that comes first, or else by spaces."""

    def __init__(self, file: str, start: int, text: str) -> None:
        comment = _COMMENT.match(text)
        self.file, self.start, self.text, self.is_comment = file, start, text, comment is not None
        text = _REMARK.sub(r"\1", text[comment.end() :] if comment else text).rstrip()
        self.gap = found[0] if (found := re.search(r"[,;|\t]", re.sub(r'"[^"]*"', "", text))) else " "
        try:
            fields = next(csv.reader([text if found else text.lstrip()], delimiter=self.gap, skipinitialspace=True))
        except csv.Error:
            fields = [text]
        self.fields = [field.strip() for field in (fields if found or '"' in text else text.split())]
        self.width = max((i + 1 for i, field in enumerate(self.fields) if field), default=0)

    def __str__(self) -> str:
        return quote(self.file, self.start)

    def node(self, column: int) -> int:
        field = self.fields[column]
        if not re.fullmatch(_NODE, field) or (value := float(field)) >= MAX_SIZE or value % 1:
            raise ValueError(f"{self} has {field[:40]!r} for a node; {Edges.RULE}")
        return int(value)

    def numbers(self) -> list[bool]:
        """Which words are numbers, however they are separated."""
        return [bool(_NUMBER.fullmatch(word)) for word in re.findall(r"""[^\s,;|"'()\[\]]+""", self.text)] or [False]


def read(text: str, options: Options) -> Edges:
    header, first = _find_start(text, options)
    options.check_claim("it", 0, 0, text.count("\n"))
    kind = found[1] if (found := _KONECT.search(text, 0, first.start)) else None
    ends, width = _find_columns(header, first, options, kind is not None)
    least, body = max(max(ends) + 1, first.width), "\n" + text[first.start :]

    def tidied(match: re.Match[str]) -> str:
        line = _Line(text, first.start + match.start(), match[0][1:])
        if line.is_comment or not line.width:
            return "\n"
        if line.width > width or len(line.fields) < least:
            count = f"{line.width} columns, not" if line.width > width else f"{line.width} of"
            raise ValueError(f"{line} has {count} the {width} columns expected. {READABLE}")
        return "\n" + first.gap.join(str(line.node(i)) if i in ends else "0" for i in range(least))

    def place(edge: int) -> str:
        number = plain.count("\n", 0, next(islice(re.finditer("\n.", plain), edge, None)).start())
        return quote(text, first.start + next(islice(re.finditer("\n", body), number, None)).start())

    is_bare = all(field.isdigit() for i, field in enumerate(first.fields) if i in ends)  # parses much faster
    node, dtype = ("[0-9]{1,10}", "i8") if is_bare else (_NODE, "f8")
    plain = re.sub(rf"\n(?!{_plain_line(node, first.gap, ends, least, width)}(?![^\n])).+", tidied, body)
    gap, stream = first.gap.strip(" ") or None, io.TextIOWrapper(io.BytesIO(plain.encode()), "utf-8")
    nodes = np.loadtxt(stream, dtype, comments=None, delimiter=gap, usecols=ends, quotechar='"', ndmin=2)
    if not header and len(nodes) - 1 == nodes[0, 1] > 2 and nodes[0, 0] >= nodes[1:].max():
        options.doubts.append(f"{first} was read as an edge; if it counts the nodes and edges, start it with #")
    if not kind and options.symmetric is None and "undirected" in (text[: first.start] + first.text).lower():
        options.doubts.append("it says undirected, but was read as listed; pass symmetric=True to add reverse edges")
    return Edges(nodes[:, 0], nodes[:, 1], place, is_symmetric=kind == "sym", is_bipartite=kind == "bip")


def _plain_line(number: str, gap: str, ends: tuple[int, int], least: int, width: int) -> str:
    """Matches the sound lines that NumPy can read as they are."""
    node, other, between = f'(?: *{number} *|"{number}")', rf'(?:[^"\n{gap}]*|"[^"\n]*")', re.escape(gap)
    if gap == " ":
        node, other, between = f'(?:{number}|"{number}")', r'(?:[^\s",;|#/{][^\s",;|]*|"[^"\n]*")', " +"
    low, high = sorted(ends)
    start = " *" * (gap == " ") + rf'(?![ \t"]*[#%/])(?:{other}{between}){{{low}}}' * (low > 0)
    middle = f"(?:{other}{between}){{{high - low - 1}}}" * (high - low > 1)
    rest = f"(?:{between}{other}){{{least - high - 1},{width - high - 1}}}" * (width - high > 1)
    remark = rf'(?:|{gap}[{{#][^"\n]*)' * gap.isspace()
    return rf"{start}{node}{between}{middle}{node}{rest}[ \t{gap}]{{0,99}}{remark}"


def _find_start(text: str, options: Options) -> tuple[_Line | None, _Line]:
    """The header, if there is one, and the first edge."""
    titles: list[_Line] = []
    comment = None
    for line in (_Line(text, match.start(), match[0]) for match in re.finditer(".+", text)):
        if line.is_comment or not line.width:
            comment = line if line.width else comment
            continue
        if titles and any(line.numbers()) and _is_header(titles[-1], line, options):
            return titles[-1], line
        picked = [bool(_NUMBER.fullmatch(field)) for i, field in enumerate(line.fields) if i in options.ends]
        if [True, True] in (line.numbers()[:2], picked) and not _has_names(line, options):
            return _check_titles(titles, comment, line, options), line
        titles.append(line)
        if len(titles) > 100:
            break
    example = f", and {titles[-1]} is not; if they stand further right, pass source= and target=" if titles else ""
    raise ValueError(f"found no edges: an edge is two node numbers on a line{example}. {READABLE}")


def _has_names(line: _Line, options: Options) -> bool:
    """Whether it holds the names that the caller gave, or those that pandas gives to an index and bare columns."""
    given = {words(end) for end in options.ends if isinstance(end, str)}
    return line.fields[:3] == ["", "0", "1"] or (bool(given) and given <= set(map(words, line.fields)))


def _is_header(title: _Line, line: _Line, options: Options) -> bool:
    if _has_names(title, options):
        return bool(title.fields[0] or line.fields[0])  # or else both are indented edges
    is_sentence = title.gap == " " and title.width not in (2, line.width) and not title.text.startswith('"')
    return not is_sentence and named_ends(title.fields) is not None


def _check_titles(titles: list[_Line], comment: _Line | None, first: _Line, options: Options) -> _Line | None:
    """Refuses to skip what may be a damaged edge. Returns the line that may name the columns."""
    alike = [line for line in titles if line.width == first.width]
    for line in titles:
        numbers, is_numeral = line.numbers(), not any(map(str.isalpha, line.text)) and re.search(r"\d", line.text)
        if numbers[0] or is_numeral or (len(numbers) <= first.width + 1 and any(numbers)) or line in alike[1:]:
            raise ValueError(f"{line} is not an edge; correct it, or start it with # if a title. {READABLE}")
    if not alike and comment and comment.width == first.width:
        is_matrix = re.match(r"(rows?|col(umn)?s?|i|j)(_|$)", words(comment.fields[0]))
        alike = [comment] if is_matrix or named_ends(comment.fields) or _has_names(comment, options) else []
    return next(iter(alike + [line for line in titles[-1:] if line.width == first.width - 1 > 1]), None)


def _find_columns(header: _Line | None, first: _Line, options: Options, is_konect: bool) -> tuple[tuple[int, int], int]:
    """The columns of the source and the target, and the number of all."""
    names = header.fields[: header.width] if header else []
    if header and header.width == first.width - 1 and header.text[0] == first.text[0] == '"':
        names = ["", *names]  # R leaves the column of row names out of the header
    is_short, width = 0 < len(names) < first.width, max(len(names), first.width, 2)
    has_value = len(names) > 2 and _VALUE.fullmatch(words(names[2]))
    skip = int(len(names) > 2 and not names[0] and not has_value)  # an index
    is_listed = header and not header.is_comment and not is_short
    is_narrow = is_konect or width - skip <= (3 if has_value or not is_listed else 2)
    named = named_ends(names)
    usual = named or ((skip, skip + 1) if is_narrow else None)
    if is_short and not all(isinstance(end, int) for end in options.ends):
        doubt = f"{header} names fewer columns than {first} has; pass source=1, target=2 if the first numbers the rows"
        if named or not is_narrow or options.ends != (None, None):
            raise ValueError(f"{doubt}, or else source=0, target=1")
        options.doubts.append(f"{doubt}; it was read as source=0, target=1")
    elif options.ends != (None, None):
        return options.pick(names + [""] * (width - len(names)), usual), width
    advice = f"pass source= and target=, by name or position, such as source={skip}, target={skip + 1}"
    if usual is None:
        raise ValueError(f"{first} has {width} columns, and it is unclear which are the edge; {advice}. {READABLE}")
    stems = [re.sub(r"[\d_]", "", words(name)) for name in names[skip : skip + 2]]
    if not named and not is_short and len(set(stems)) > 1 and stems != ["u", "v"]:
        doubt = f"{header} leaves the direction of the edges unclear"
        if is_listed and (
            named_ends([names[0], "source"], exact=True) or named_ends(["target", *names[1:]], exact=True)
        ):
            raise ValueError(f"{doubt}; {advice}")
        options.doubts.append(f"{doubt}, so the second column attends to the first, unlike in a matrix; {advice}")
    return usual, width
