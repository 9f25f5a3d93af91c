"""The language-model example, at a toy size and offline."""

import pytest
import torch


@pytest.fixture
def tiny_model(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(20)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, initializer_range=0.2, **sizes))
    model.save_pretrained(tmp_path)
    return model


def test_the_example_prints_perplexities(tiny_model, device, tmp_path, capsys):
    """A window of 20 and 10 sinks cover all 30 tokens; the window alone does not."""
    import smollm_window

    ids = torch.randint(20, (1, 30))
    (tmp_path / "text.txt").write_text(" ".join(map(str, ids[0].tolist())))
    options = ["--model", str(tmp_path), "--window", "20", "--sinks", "10", "--device", device]
    smollm_window.main([str(tmp_path / "text.txt"), *options])
    full, window, with_sinks = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines()[-3:])
    exact = pytest.approx(tiny_model(ids, labels=ids).loss.exp().item(), rel=0.02 if device == "cuda" else 1e-3)
    assert full == exact
    assert with_sinks == exact
    assert window != with_sinks


@pytest.mark.parametrize(("content", "message"), [(b"", "at least 2"), ("1 2".encode("utf-16"), "UTF-8")])
def test_the_example_explains_an_unusable_text(tiny_model, tmp_path, capsys, content, message):
    import smollm_window

    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit):
        smollm_window.main([str(tmp_path / "text.txt"), "--model", str(tmp_path)])
    assert message in capsys.readouterr().err
