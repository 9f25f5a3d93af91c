"""A subclass that supplies the pattern, inside torch's Transformer layers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from csr_attention import patterns
from csr_attention.nn import SparseMultiheadAttention

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

WIDTH, HEADS, LENGTH = 64, 4, 9
WINDOW = patterns.window(LENGTH, 3, 1)
OUTSIDE = ~WINDOW.to_dense()[0, 0]
PADDING = torch.arange(LENGTH) >= torch.tensor([[8], [6]])  # no sequence is as long as the pattern
LATER = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


class Windowed(SparseMultiheadAttention):
    def __init__(self, dense):
        super().__init__(WIDTH, HEADS)
        self.load_state_dict(dense.state_dict())
        self.pattern = WINDOW

    def forward(self, query, key, value, **options):
        self.pattern = self.pattern.to(query.device)
        return super().forward(query, key, value, self.pattern, **options)


def sparse_copy(model):
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.MultiheadAttention):
                setattr(module, name, Windowed(child))
    return model


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 16, dropout=0, batch_first=True)


def close(ours, theirs):
    assert_close(ours.double().cpu(), theirs, atol=1e-4, rtol=1e-4)


@pytest.fixture(params=["training", "eval", "no_grad", "inference_mode"])
def run(request, device):
    def run(model, *args, **options):
        options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
        model.to(device).train(request.param == "training")
        with getattr(torch, request.param, torch.enable_grad)():
            return model(*(x.to(device) for x in args), **options)

    return run


def test_encoder_layer(run):
    dense, x, pairs = encoder_layer(), torch.randn(2, LENGTH, WIDTH), torch.rand(2 * HEADS, LENGTH, LENGTH) < 0.5
    pairs.diagonal(0, 1, 2).fill_(False)
    sparse, dense = sparse_copy(dense), dense.double()
    close(run(sparse, x), dense(x.double(), OUTSIDE))
    close(run(sparse, x, src_key_padding_mask=PADDING), dense(x.double(), OUTSIDE, PADDING))
    close(run(sparse, x, src_mask=pairs), dense(x.double(), OUTSIDE | pairs))


@pytest.mark.parametrize("swapped", ["before stacking", "after stacking", "in the last layer"])
def test_encoder_with_padding(run, swapped):
    """An encoder that was stacked from dense layers nests its input when no gradient is needed."""
    dense, x = nn.TransformerEncoder(encoder_layer(), 2), torch.randn(2, LENGTH, WIDTH)
    sparse, masks = sparse_copy(dense), [OUTSIDE, OUTSIDE]
    if swapped == "before stacking":
        sparse = nn.TransformerEncoder(sparse.layers[0], 2)
    elif swapped == "in the last layer":
        sparse.layers[0], masks[0] = copy.deepcopy(dense.layers[0]), None
    expected = x.double()
    for layer, mask in zip(dense.double().layers, masks):
        expected = layer(expected, mask, PADDING)
    close(run(sparse, x, src_key_padding_mask=PADDING).cpu()[~PADDING], expected[~PADDING])


def test_decoder(run):
    dense = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 16, dropout=0, batch_first=True), 2)
    x, memory = torch.randn(2, 2, LENGTH, WIDTH)
    sparse, (later, padding) = sparse_copy(dense), (torch.where(mask, -torch.inf, 0) for mask in (LATER, PADDING))
    with pytest.raises(TypeError, match="torch.where"):  # the decoder hands on booleans as they are
        run(sparse, x, memory, memory_key_padding_mask=PADDING)
    out = run(sparse, x, memory, tgt_mask=later, memory_key_padding_mask=padding)
    close(out, dense.double()(x.double(), memory.double(), OUTSIDE | LATER, OUTSIDE, None, PADDING))


def test_a_compiled_layer_takes_a_mask_and_checks_it():
    layer, x = sparse_copy(encoder_layer()), torch.randn(2, LENGTH, WIDTH)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    padding = torch.where(PADDING, -torch.inf, 0)
    assert_close(compiled(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=PADDING))
    with pytest.raises(RuntimeError, match="only 0 and -inf"):
        compiled(x, src_key_padding_mask=PADDING.float())


def test_both_kinds_of_mask_apply_together():
    module, x, keep = SparseMultiheadAttention(WIDTH, HEADS), torch.randn(2, LENGTH, WIDTH), torch.rand(2, LENGTH) < 0.6
    out, _ = module(x, pattern=WINDOW, keep_keys=keep, key_padding_mask=torch.where(PADDING, -torch.inf, 0))
    assert_close(out, module(x, pattern=WINDOW, keep_keys=keep & ~PADDING)[0])


def test_other_nested_inputs_are_refused():
    module, parts = SparseMultiheadAttention(WIDTH, HEADS), [torch.zeros(n, WIDTH) for n in (3, 12)]
    with pytest.raises(TypeError, match="pad them"):
        module(torch.nested.nested_tensor(parts, layout=torch.jagged), pattern=WINDOW)
    with pytest.raises(TypeError, match="pad them"):
        module(torch.zeros(2, LENGTH, WIDTH), torch.nested.nested_tensor(parts), pattern=WINDOW)
    with pytest.raises(ValueError, match="9 rows"):
        module(torch.nested.nested_tensor(parts), pattern=WINDOW)
