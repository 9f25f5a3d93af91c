"""Runs `benchmark.py --cases blocks`, with any other of its options."""

import sys

import benchmark


def main(argv: list[str] | None = None) -> int:
    return benchmark.main(["--cases", "blocks", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
