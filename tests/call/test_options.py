"""The table of options, and what holds for every line of it."""

import inspect

import pytest
import torch
from closures import with_words
from problems import EVERY_OPTION, F32, Variant, make_counts, make_problem

from csr_attention import explain, sparse_attention
from csr_attention.call.options import COMPOUND, OPTIONS, PER_ENTRY, in_use
from csr_attention.dispatch.compiled.setting import Setting, flatten
from csr_attention.dispatch.prepared import check_call
from csr_attention.engines.choice import ENGINES
from csr_attention.engines.staged.engine import Staged

NOT_OPTIONS = ("query", "key", "value", "offset", "columns", "scale", "return_lse", "engine")
NOT_KEYWORDS = ("edge_key_projection", "edge_value_projection", "uncompiled_function")


def arguments(name=""):
    """Every keyword, in the form that gives the call the option `name`."""
    problem = make_problem(Variant(F32, options=EVERY_OPTION), make_counts("band", 9, 9), "cpu")
    projections = "projected_key projected_value" if name.endswith("projection") else ""
    return with_words(problem, f"relative gatv2 sinks {projections}").arguments


def test_every_keyword_is_in_the_table_and_some_engine_serves_it():
    assert {*inspect.signature(sparse_attention).parameters, *NOT_KEYWORDS} == {*NOT_OPTIONS, *OPTIONS}
    assert set().union(*(engine.options for engine in ENGINES.values())) == set(OPTIONS)
    assert {*arguments(), *NOT_KEYWORDS} - {*NOT_OPTIONS} == set(OPTIONS)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "uncompiled_function"])
def test_an_engine_refuses_an_option_that_it_does_not_declare(monkeypatch, name):
    class Forgetful(Staged):
        name = "forgetful"

        def estimate(self, call, to_beat):
            return super().estimate(call, to_beat)._replace(seconds=0)

    monkeypatch.setitem(ENGINES, "forgetful", Forgetful())
    assert explain(**arguments(name)).engine == "forgetful"

    Forgetful.options = set(OPTIONS) - {name}
    with pytest.raises(ValueError, match=f"engine='forgetful' cannot serve this call: it does not take {name};"):
        sparse_attention(**arguments(name), engine="forgetful")
    found = explain(**arguments(name))
    assert found.engine == "staged" and f"does not take {name}" in found.reason


def test_the_custom_operators_carry_every_option(monkeypatch):
    monkeypatch.setattr("csr_attention.dispatch.prepared.is_traced", lambda tensor: tensor.is_floating_point())
    given = arguments()
    call = check_call(*[given.pop(name) for name in NOT_OPTIONS[:5]], None, in_use(**given))
    carried = Setting(*flatten(call.pattern, call.scale, call.options)).options(call.query, {})
    assert {*call.options, *NOT_KEYWORDS} == set(OPTIONS) == {*carried, *PER_ENTRY, *NOT_KEYWORDS}
    for name, value in carried.items():
        torch.testing.assert_close(*[x.tensors if name in COMPOUND else x for x in (value, call.options[name])])
