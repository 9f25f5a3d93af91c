import gradcheck
import pytest
import torch

from csr_attention import sparse_attention

SMALL = ["--device", "cpu", "--rows", "20", "--keys", "30", "--kv-heads", "2", "--dim", "4"]


def table(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


def test_every_engine_of_the_device_passes(device, capsys):
    assert gradcheck.main(["--device", device, "--masks", "none", "--dtype", "bfloat16"]) == 0
    lines = table(capsys)
    assert lines[0][1:4] == ["staged", "float64", "differences"]
    assert {line[1] for line in lines} >= {"staged", "chunked", *["gather"] * (device == "cuda")}
    assert {line[-1] for line in lines} == {"ok"}


def test_by_default_it_tries_no_masks_and_all(capsys):
    assert gradcheck.main(SMALL) == 0
    assert {line[0] for line in table(capsys)} == {"none", "key-padding,attn,causal,bias"}


def wrong_first(query):
    return query + 0.01 * (query - query.detach())


def wrong_second(query):
    return query + 0.01 * (query - query.detach()) ** 2


def wrong_in_float32(query):
    return wrong_first(query) if query.dtype == torch.float32 else query


@pytest.mark.parametrize(
    ("fault", "line", "column"), [(wrong_first, 0, 4), (wrong_second, 0, 5), (wrong_in_float32, 1, 4)]
)
def test_a_planted_fault_fails_the_check(fault, line, column, monkeypatch, capsys):
    def faulty(query, *args, **kwargs):
        return sparse_attention(fault(query), *args, **kwargs)

    monkeypatch.setattr(gradcheck, "sparse_attention", faulty)
    assert gradcheck.main([*SMALL, "--masks", "none"]) == 1
    found = table(capsys)[line]
    assert found[-1] == "FAILED" and float(found[column]) > float(found[6])


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--engines", "tile"], "cannot serve"), (["--rows", "0"], "--rows"), (["--heads", "3"], "divide")],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        gradcheck.main([*SMALL, *options])
    assert stop.value.code == 2 and message in capsys.readouterr().err
