"""The sweep over transformers' model types tells a match from a refusal, a difference and a failure."""

import pytest

pytest.importorskip("transformers")

import sweep_transformers  # noqa: E402

from csr_attention import patterns  # noqa: E402
from csr_attention.integrations.transformers import attention  # noqa: E402


def test_matches_and_clear_refusals_pass(capsys):
    assert sweep_transformers.main(["mistral", "doge"]) == 0
    text = capsys.readouterr().out
    assert "mistral: matches (MistralForCausalLM: outputs, gradients, generate, static cache)" in text
    assert "doge: refuses" in text and "| Matches | 1 |" in text


@pytest.mark.parametrize(("rows", "outcome"), [(12, "differs (in outputs"), (11, "fails (ValueError")])
def test_attention_over_other_keys_does_not(rows, outcome, monkeypatch, capsys):
    attend, wrong = attention.sparse_attention, patterns.causal(rows)
    monkeypatch.setattr(attention, "sparse_attention", lambda *qkv, **options: attend(*qkv[:3], wrong, **options))
    assert sweep_transformers.main(["mistral"]) == 1
    assert f"mistral: {outcome}" in capsys.readouterr().out


def test_a_match_counts_only_if_wrong_attention_would_show(monkeypatch, capsys):
    assert sweep_transformers.main(["blip_2_vision_model"]) == 0
    monkeypatch.delitem(sweep_transformers.trial.PARTICULARS, "blip_2_vision_model")  # its embeddings are then zeros
    assert sweep_transformers.main(["blip_2_vision_model"]) == 1
    assert "blip_2_vision_model: would match with wrong attention too" in capsys.readouterr().out


def test_a_difference_is_traced_to_queries_that_see_no_key(capsys):
    assert sweep_transformers.main(["recurrent_gemma"]) == 0
    assert "recurrent_gemma: matches but for queries that see no key" in capsys.readouterr().out


def test_an_unknown_type_is_named(capsys):
    with pytest.raises(SystemExit):
        sweep_transformers.main(["lama"])
    assert "no model type called lama" in capsys.readouterr().err
