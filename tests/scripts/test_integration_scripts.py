"""The PyG benchmark and the language-model example, at toy sizes and offline."""

import json

import pytest
import torch

SMALL = ["--workloads", "graph-hubs", "--seconds", "0"]


@pytest.fixture
def benchmark_pyg():
    pytest.importorskip("torch_geometric")
    import benchmark_pyg

    return benchmark_pyg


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


def test_the_pyg_benchmark_checks_and_times_both_layers(benchmark_pyg, device, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert not benchmark_pyg.main([*SMALL, "--size", "0.01", "--device", device, "--json", str(path)])
    rows = json.loads(path.read_text())["rows"]
    assert [(row["edge_dim"], row["layer"]) for row in rows] == [(0, "auto"), (0, "pyg"), (16, "auto"), (16, "pyg")]
    assert all(row["status"] == "ok" and row["step_ms"] > 0 and row["peak_bytes"] > 0 for row in rows)
    assert "Speed-up" in capsys.readouterr().out


def test_the_pyg_benchmark_halves_a_graph_that_does_not_fit(benchmark_pyg, monkeypatch, capsys):
    real = benchmark_pyg.torch_geometric.nn.TransformerConv.forward

    def forward(layer, x, edge_index, edge_attr):
        if len(x) > 400 and x.dtype != torch.float64:
            raise torch.OutOfMemoryError
        return real(layer, x, edge_index, edge_attr)

    monkeypatch.setattr(benchmark_pyg.torch_geometric.nn.TransformerConv, "forward", forward)
    assert not benchmark_pyg.main([*SMALL, "--size", "0.15", "--edge-dims", "0", "--device", "cpu"])
    cells = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [(line[2], line[5] == "out of memory", bool(line[8])) for line in cells] == [
        ("600", False, False),
        ("600", True, False),
        ("300", False, True),
        ("300", False, False),
    ]


def test_the_pyg_benchmark_fails_on_a_wrong_result(benchmark_pyg, monkeypatch, capsys):
    real = benchmark_pyg.TransformerConv.forward
    monkeypatch.setattr(benchmark_pyg.TransformerConv, "forward", lambda *args: real(*args) * 1.01)
    assert benchmark_pyg.main([*SMALL, "--size", "0.01", "--edge-dims", "0", "--device", "cpu"])
    assert "wrong" in capsys.readouterr().out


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
