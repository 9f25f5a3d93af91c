"""Writes the archive that the tests beside it read. With RELEASE a checkout of f13ff06:

PYTHONPATH=RELEASE python tests/release/record.py
"""

import importlib
import inspect
import io
import json
import pickle
import random
import re
import tempfile
import zipfile
from pathlib import Path

import torch
from stored import ARCHIVE, MODULES, OBJECTS, PATTERNS, Local, numbers, one_rank, qkv, use_sharded
from surface import parameters, parser_of

import csr_attention
from csr_attention import distributed
from csr_attention.compat.deepspeed.sparse_attention_utils import _keep_mask_small

ROOT = Path(csr_attention.__file__).parents[1]
WORDS = set(re.findall(r"[`.](\w+)", "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))))
MAY_CHANGE = {"derived", "indices", "is_checked", "private_transpose", "store"}
OPERATORS = {f"__{name}__" for name in ("call", "or", "and", "sub", "getitem", "add", "mul")}

PUBLIC = """nn patterns distributed integrations.pyg integrations.transformers compat.paddle compat.triton
compat.deepspeed compat.deepspeed.bert_sparse_self_attention compat.deepspeed.matmul compat.deepspeed.softmax
compat.deepspeed.sparse_attention_utils compat.deepspeed.sparse_self_attention compat.deepspeed.sparsity_config
compat.xformers compat.xformers.attention_patterns compat.xformers.ops compat.xformers.sparse
compat.xformers.sparsity_config"""


def is_ours(value):
    return getattr(value, "__module__", "").startswith("csr_attention")


def exported(module):
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in module.__all__}
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", "") == module.__name__
    }


def members(cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)} - MAY_CHANGE
    is_documented = ".compat." in cls.__module__
    return sorted(n for n in names if n in OPERATORS or (n[0] != "_" and (is_documented or n in WORDS)))


def public_values():
    for module in ["csr_attention", *(f"csr_attention.{name}" for name in PUBLIC.split())]:
        for name, value in exported(importlib.import_module(module)).items():
            yield f"{module}:{name}", value
            for member in members(value) if inspect.isclass(value) else ():
                yield f"{module}:{name}.{member}", getattr(value, member)


def command_lines(command):
    """A line for each option and for each of its choices."""
    actions = [action for action in parser_of(ROOT, command, [], parse=False)._actions if action.dest != "help"]

    def examples(action):
        if action.nargs == 0:
            return [[]]
        default = action.default if isinstance(action.default, list | tuple) else [action.default]
        given = [str(value) for value in default if value is not None and not isinstance(value, Path)]
        return [[str(choice)] for choice in action.choices or ()] or [given or ["1"]]

    needed = [word for a in actions if a.required for word in (*a.option_strings[:1], *examples(a)[0])]
    lines = [needed]
    for action in actions:
        lines += [[*needed, flag, *words] for flag in action.option_strings for words in examples(action)]
        lines += [] if action.option_strings else examples(action)
    for line in lines:
        parser_of(ROOT, command, line)
    return lines


def saved(value, save=torch.save):
    save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def files():
    values = dict(public_values())
    yield "signatures.json", json.dumps({k: parameters(v) if callable(v) else None for k, v in values.items()})
    commands = ["csr_attention/__main__.py", *(f"scripts/{path.name}" for path in sorted(ROOT.glob("scripts/*.py")))]
    yield "commands.json", json.dumps({command: command_lines(command) for command in commands})

    named = {k: v for k, v in values.items() if callable(v) and not inspect.ismethod(v)}
    named[f"{_keep_mask_small.__module__}:_keep_mask_small"] = _keep_mask_small  # a converted BERT holds this hook
    yield "references.pickle", pickle.dumps({name: pickle.dumps(value) for name, value in named.items()})
    yield "explanation.pickle", pickle.dumps(csr_attention.explain(*qkv(), PATTERNS["window"]()))

    results = {}
    for name, (make, use) in OBJECTS.items():
        value = make()
        yield f"{name}/fresh.pt", saved(value)
        results[name] = use(value)
        yield f"{name}/used.pt", saved(value)
        yield f"{name}/used.pickle", pickle.dumps(value)
        if name in MODULES:
            yield f"{name}/state.pt", saved(value.state_dict())
    for name, make in PATTERNS.items():
        with tempfile.TemporaryDirectory() as folder:
            make().save(path := Path(folder, "pattern.npz"))
            yield f"{name} pattern/file.npz", path.read_bytes()

    with one_rank():
        sharded = distributed.ShardedPattern(PATTERNS["window"]())
        yield "sharded/fresh.pt", saved(sharded)
        results["sharded"] = use_sharded(sharded)
        yield "sharded/used.pt", saved(sharded)

    program = torch.export.export(module := Local(), (numbers(2, 8, 8),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # the paths of this machine
    yield "program.pt2", saved(program, torch.export.save)
    x = numbers(2, 8, 8).requires_grad_()
    results["program"] = (outs := module(x)), torch.autograd.grad(sum(out.sin().sum() for out in outs), x)
    yield "results.pt", saved(results)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in files():
            archive.writestr(name, contents)
