"""Hugging Face models with random weights, where only `attn_implementation` differs between the contestants.

On a GPU they have their real widths and a few layers. The CPU gets narrower ones, with heads of the real size.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..case import Case, Contestant, Entry, Formula, Maker, Setup
from ..peers import require
from ..reference import Rule, by_rule
from .patterns import band_rule

BLOCK, NARROWING = 128, 8
IMPLEMENTATIONS = {"sdpa": "sdpa", "flex": "flex_attention"}
"""The peers' names in transformers."""


def gemma3_step(s: Setup) -> Case:
    """Gemma 3 4B's five sliding layers and one global one, forward and backward, without embeddings or logits."""
    n = s.rows(32_768, 2048, BLOCK)
    window, widths = min(1024, n // 2), _widths(s, hidden_size=2560, intermediate_size=10_240)
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "num_hidden_layers": 6}
    model = _model(s, "Gemma3TextModel", **widths, **sizes, sliding_window=window, vocab_size=8).train()
    x = _states(s, n, model.config).requires_grad_()
    checked = {model.layers[0].self_attn: band_rule(window - 1), model.layers[-1].self_attn: band_rule(n)}

    def forward() -> Tensor:
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    def formula(rows: Tensor, dtype: torch.dtype) -> Tensor:
        first, last = (
            _exact(layer, x, model.rotary_emb(x, _positions(x), layer.layer_type), rule)(rows, dtype)
            for layer, rule in checked.items()
        )
        return first + last

    trained = [x, *model.layers.parameters(), *model.norm.parameters()]
    contestant = partial(_training, model.config, forward, trained, lambda: _side_by_side(forward, list(checked), x))
    return _case(x, formula, contestant, "sdpa", "flex")


def deepseek_layer(s: Setup) -> Case:
    """DeepSeek V3.2's attention layer, forward and backward. 2,048 random keys a query stand in for its indexer."""
    transformers, n = _transformers(), s.rows(16_384, 2048, BLOCK)
    widths = _widths(s, hidden_size=7168, num_attention_heads=128, num_key_value_heads=128)
    config, code = transformers.DeepseekV32Config(**widths), transformers.models.deepseek_v32.modeling_deepseek_v32
    with torch.device(s.device):
        layer, rotary = code.DeepseekV32Attention(config, 0).to(s.dtype()), code.DeepseekV32RotaryEmbedding(config)
        table = torch.rand(n, n).tril_().topk(min(2048, n // 8), sorted=False).indices.int()
    layer.indexer, x = _Chosen(table[None]), _states(s, n, config).requires_grad_()
    rotation = rotary(x, _positions(x))

    def forward() -> Tensor:
        mask = transformers.masking_utils.create_causal_mask(config, x, None, None, allow_is_causal_skip=False)
        return layer(x, rotation, mask)[0]

    def rule(i: Tensor, j: Tensor) -> Tensor:
        return torch.zeros_like(j <= i).scatter_(1, table[i[:, 0]].long(), True) & (j <= i)

    contestant = partial(_training, config, forward, [x, *layer.parameters()], forward)
    return _case(x, _exact(layer, x, rotation, rule), contestant, "sdpa")


def mistral_token(window: int | None, s: Setup) -> Case:
    """Four layers of Mistral 7B decode a token after 8,192, as in `generate`: the cache and the mask grow each step."""
    transformers, n = _transformers(), s.rows(8192, 8192, BLOCK)
    widths = _widths(s, hidden_size=4096, intermediate_size=14_336, vocab_size=32_000)
    sizes = {"num_hidden_layers": 4, "head_dim": 128, "sliding_window": window and min(window, n // 2)}
    model = _model(s, "MistralForCausalLM", **widths, **sizes).eval().requires_grad_(False)
    x = _states(s, 1, model.config) * model.config.initializer_range
    context = torch.randn(4, 2, 1, 8, n, 128, dtype=x.dtype, device=s.device)

    def decoder(model: Any) -> Callable[[], Tensor]:
        cache, mask = transformers.DynamicCache(config=model.config), x.new_ones(1, n, dtype=torch.long)
        for index, (key, value) in enumerate(context.to(model.dtype)):
            cache.update(key, value, index)
        token = x.to(model.dtype)

        @torch.no_grad()
        def step() -> Tensor:
            nonlocal mask
            mask = torch.cat([mask, mask[:, -1:]], dim=1)
            return model(inputs_embeds=token, attention_mask=mask, past_key_values=cache).logits

        return step

    def contestant(implementation: str) -> Contestant:
        model.set_attn_implementation(implementation)
        return Contestant(decoder(model), lambda grad: [decoder(model)()], [x])

    def formula(rows: Tensor, dtype: torch.dtype) -> Tensor:
        plain = copy.deepcopy(model).to(dtype)
        plain.set_attn_implementation("eager")
        return decoder(plain)()

    return _case(x, formula, contestant, "sdpa")


def _case(x: Tensor, formula: Formula, contestant: Callable[[str], Contestant], *peers: str) -> Case:
    def ours(engine: str) -> Contestant:
        from csr_attention.integrations.transformers import register

        register("csr", engine=engine)
        return contestant("csr")

    others: dict[str, Maker] = {peer: partial(contestant, IMPLEMENTATIONS[peer]) for peer in peers}
    return Case([x], formula, ours, others, rounds=True)


def _training(
    config: Any, forward: Callable[[], Tensor], trained: list[Tensor], checked: Callable[[], Tensor], name: str
) -> Contestant:
    """A step finds the gradients of all that is `trained`, whose first is the input."""
    config._attn_implementation, x = name, trained[0]
    grad_out = torch.randn_like(x)

    def results(grad: Tensor) -> tuple[Tensor, ...]:
        out = checked()
        return out, *torch.autograd.grad(out, x, grad)

    return Contestant(lambda: torch.autograd.grad(forward(), trained, grad_out), results, [x])


def _side_by_side(forward: Callable[[], Tensor], layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The sum of what attention layers make of `x` inside their model, which float64 can check on a few rows."""
    outs: list[Tensor] = []

    def given_x(layer: nn.Module, args: Any, keywords: dict[str, Any]) -> Any:
        return args, keywords | {"hidden_states": x}

    hooks = [layer.register_forward_pre_hook(given_x, with_kwargs=True) for layer in layers]
    hooks += [layer.register_forward_hook(lambda layer, args, out: outs.append(out[0])) for layer in layers]
    try:
        forward()
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(outs).sum(0)


def _exact(layer: Any, x: Tensor, rotation: Sequence[Tensor], rule: Rule) -> Formula:
    """An attention layer's own projections, around dense attention for the sampled rows."""

    def formula(rows: Tensor, dtype: torch.dtype) -> Tensor:
        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
            out = by_rule([query * (scaling * query.shape[3] ** 0.5), key, value], rule)(rows, dtype).transpose(1, 2)
            return out.new_zeros(1, query.shape[2], *out.shape[2:]).index_copy(1, rows, out), None

        _transformers().AttentionInterface.register("sampled", attend)
        plain = copy.deepcopy(layer).to(dtype).requires_grad_(False)
        plain.config._attn_implementation = "sampled"
        return plain(x.to(dtype), [part.to(dtype) for part in rotation], x.new_empty(1, 1, 0, 0))[0][:, rows]

    return formula


class _Chosen(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        return self.table.clone()


def _transformers() -> Any:
    return require("transformers", "transformers")


def _widths(s: Setup, **real: int) -> dict[str, int]:
    return {name: width // NARROWING if s.device == "cpu" else width for name, width in real.items()}


def _model(s: Setup, name: str, **settings: Any) -> Any:
    model_class = getattr(_transformers(), name)
    with torch.device(s.device):
        return model_class._from_config(model_class.config_class(**settings), dtype=s.dtype())


def _states(s: Setup, tokens: int, config: Any) -> Tensor:
    return torch.randn(1, tokens, config.hidden_size, dtype=s.dtype(), device=s.device)


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)[None]


ENTRIES = {
    "gemma3-step": Entry("models", gemma3_step, ("sdpa", "flex"), "sdpa"),
    "deepseek-layer": Entry("models", deepseek_layer, ("sdpa",), "sdpa"),
    "mistral-token": Entry("models", partial(mistral_token, 4096), ("sdpa",), "sdpa"),
    "mistral-token-full": Entry("models", partial(mistral_token, None), ("sdpa",), "sdpa"),
}
