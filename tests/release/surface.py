"""Reads signatures and command lines off whichever `csr_attention` is imported."""

import argparse
import functools
import inspect
import sys
from unittest import mock


def parameters(function):
    """`[name, kind, default]` for each parameter, with the default's `repr` or None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


class Parsed(BaseException):
    """Stops a command before it does its work."""


def parser_of(root, command, line, *, parse=True):
    """Runs a file as the main module until its parser has accepted `line`. A refusal raises `SystemExit`."""
    parse_args = argparse.ArgumentParser.parse_args

    def stop(parser, *args, **kwargs):
        if parse:
            parse_args(parser, *args, **kwargs)
        raise Parsed(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "argv", [command, *line]),
        mock.patch.object(sys, "path", [str(root / "scripts"), *sys.path]),
    ):
        try:
            package = None if command.startswith("scripts/") else "csr_attention"
            exec(
                _code_of(root / command),
                {"__name__": "__main__", "__file__": str(root / command), "__package__": package},
            )
        except Parsed as parsed:
            return parsed.args[0]
    raise AssertionError(f"{command} parsed no arguments")


@functools.cache
def _code_of(path):
    return compile(path.read_text("utf-8"), path, "exec")
