"""Runs SmolLM2-135M over a text file with full attention, with a window, and with a window plus sink tokens.

Prints each one's perplexity, time and peak memory. The model was trained with full attention and is not tuned here.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from csr_attention import Pattern, patterns
from csr_attention.diagnostics.measure import median_ms, peak_bytes
from csr_attention.integrations.transformers import Context, register

LOGIT_ROWS = 256
"""Logits are made for this many tokens at a time, or they would take more memory than all the rest."""


def window_with_sinks(window: int, sinks: int) -> Callable[[Context], Pattern]:
    """Each token sees the latest `window` tokens, itself among them, and the first `sinks`."""

    def make_pattern(context: Context) -> Pattern:
        n, keys, start, device = context.num_queries, context.num_keys, context.query_start, context.device
        recent = patterns.window(n, window - 1, num_keys=keys, query_start=start, device=device)
        return recent | patterns.global_tokens(n, sinks, causal=True, num_keys=keys, query_start=start, device=device)

    return make_pattern


@torch.inference_mode()
def report(label: str, model: PreTrainedModel, tokens: Tensor) -> None:
    def hidden_states() -> Tensor:
        return model.base_model(tokens[None], use_cache=False).last_hidden_state[0]

    loss = sum(
        torch.nn.functional.cross_entropy(model.lm_head(states).float(), targets, reduction="sum").item()
        for states, targets in zip(hidden_states()[:-1].split(LOGIT_ROWS), tokens[1:].split(LOGIT_ROWS))
    )
    perplexity = math.exp(loss / (len(tokens) - 1))
    milliseconds = median_ms(hidden_states, tokens.device, seconds=1.0)
    mebibytes = peak_bytes(hidden_states, tokens.device) / 2**20
    print(f"{label:<26}{perplexity:>11.2f}{milliseconds:>11.1f}{mebibytes:>11.1f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hugging Face Hub, or a folder")
    add("--tokens", type=int, default=2048, help="how much of the text to read")
    add("--window", type=int, default=256)
    add("--sinks", type=int, default=4)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.window < 1 or args.sinks < 0:
        parser.error("--tokens must be at least 2, --window at least 1 and --sinks at least 0")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    ids = AutoTokenizer.from_pretrained(args.model)(text, truncation=True, max_length=args.tokens).input_ids
    if len(ids) < 2:
        parser.error(f"{args.text} has {len(ids)} tokens, and perplexity needs at least 2")
    tokens = torch.tensor(ids, device=args.device)
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, attn_implementation="sdpa").to(args.device)

    print(f"{args.model}, {len(tokens):,} tokens, {args.device}, {dtype}.")
    print("Time and memory are those of one pass through the layers, beyond the weights and the pattern.\n")
    print(f"{'Attention':<26}{'Perplexity':>11}{'Time, ms':>11}{'Peak MiB':>11}")
    report("full (sdpa)", model, tokens)
    for sinks in sorted({0, args.sinks}):
        register("window", window_with_sinks(args.window, sinks), per_layer=False)
        model.set_attn_implementation("window")
        report(f"window {args.window} + {sinks} sinks", model, tokens)


if __name__ == "__main__":
    main()
