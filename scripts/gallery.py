"""Draws the gallery in docs/patterns.md: runs each line of code, saves its picture and rewrites the table."""

import argparse
import re
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csr_attention import Pattern, patterns

GALLERY = {
    "causal": "patterns.causal(64)",
    "window": "patterns.window(64, 8)",
    "dilated": "patterns.window(64, 4, 4, dilation=3)",
    "decoding": "patterns.window(16, 20, query_start=48)",
    "strided": "patterns.strided(64, 8, causal=True) | patterns.window(64, 7)",
    "global": "patterns.global_tokens(64, [0, 1, 40])",
    "random": "patterns.random(64, 4, seed=1)",
    "longformer": "patterns.longformer(64, 5, global_tokens=2)",
    "bigbird": "Pattern.from_block_layout(patterns.bigbird(16, 1, global_tokens=1, random=1), 4)",
    "documents": "patterns.documents([24, 10, 30], causal=True)",
    "neighborhood": "patterns.neighborhood((8, 8), 3)",
    "axial": "patterns.axial((8, 8))",
    "knn": "patterns.knn(torch.arange(64.0)[:, None].mul(0.3).sin(), 6)",
    "top_k": "patterns.top_k(torch.randn(64, 64).cumsum(0).topk(4).indices)",
    "rule": "patterns.from_rule(lambda b, h, q, k: (k <= q) | (k < 20), 64)",
}
TABLE = re.compile(r"^\| Picture \| Code \|\n(?:\|.*\n)*", re.MULTILINE)


def draw(code: str, path: Path) -> None:
    torch.manual_seed(0)
    pattern: Pattern = eval(code, {"torch": torch, "Pattern": Pattern, "patterns": patterns})
    rows, keys = pattern.shape[2:]
    figure = Figure(figsize=(keys + 2, rows + 2), dpi=2)  # two pixels an entry, inside a frame
    ax = pattern.plot(ax=figure.add_axes((1 / (keys + 2), 1 / (rows + 2), keys / (keys + 2), rows / (rows + 2))))
    ax.set_axis_off()
    ax.images[0].set_cmap(ax.images[0].get_cmap().with_extremes(bad="white"))
    figure.savefig(path, facecolor="lightgrey", metadata={"Software": None})


def table() -> str:
    lines = ["| Picture | Code |", "|---|---|"]
    for name, code in GALLERY.items():
        escaped = code.replace("|", r"\|")
        lines.append(f"| ![{name}](gallery/{name}.png) | `{escaped}` |")
    return "\n".join(lines) + "\n"


def write(docs: Path) -> None:
    page = docs / "patterns.md"
    text, found = TABLE.subn(lambda _: table(), page.read_text(encoding="utf-8"))
    if found != 1:
        raise SystemExit(f"{page} must have one table headed '| Picture | Code |', but has {found}")
    (docs / "gallery").mkdir(exist_ok=True)
    for name, code in GALLERY.items():
        draw(code, docs / "gallery" / f"{name}.png")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs", help="the folder to write to")
    write(parser.parse_args().docs)
