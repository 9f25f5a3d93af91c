"""Compares attn_implementation="csr" with eager attention on every model type that uses the attention interface.

Each is built tiny with random weights, on the CPU; nothing is downloaded. Prints a line for each, then the counts.
Some need timm. The exit status is 1 if any goes unchecked, differs, or fails with anything but a clear refusal.
"""

import argparse
import collections
import gc
import os
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations would be fetched
sys.path.append(str(Path(__file__).resolve().parents[1]))

import transformers
from sweep import trial


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="such as llama or t5 (default: all)")
    chosen = parser.parse_args(argv).types
    if unknown := [name for name in chosen if name not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no model type called {', '.join(unknown)}")

    counts: collections.Counter[str] = collections.Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in chosen or trial.model_types():
            result = trial.run(name)
            counts[result.outcome] += 1
            print(f"{name}: {result.outcome} ({result.note})", flush=True)
            gc.collect()  # or the models that were tried pile up
    print(f"\n| Of {counts.total()} model types in transformers {transformers.__version__} | Count |\n|---|--:|")
    print("\n".join(f"| {outcome[0].upper()}{outcome[1:]} | {counts[outcome]} |" for outcome in trial.OUTCOMES))
    return int(any(counts[outcome] for outcome in (trial.UNFELT, trial.NOT_BUILT, trial.DIFFERS, trial.FAILS)))


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sys.exit(main())
