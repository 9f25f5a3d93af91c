"""One model type with `attn_implementation="csr"`, beside the same weights with eager attention."""

import contextlib
import copy
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

from csr_attention.integrations.transformers import attention, register

from .configs import ABSENT, Settings, small_configs
from .inputs import Inputs, candidates, text
from .particulars import PARTICULARS, Particular

MATCHES, BUT_FOR_BLIND, REFUSES, UNUSED, UNFELT, NOT_BUILT, DIFFERS, FAILS = OUTCOMES = (
    "matches",
    "matches but for queries that see no key",
    "refuses",
    "never calls the attention function",
    "would match with wrong attention too",
    "not built",
    "differs",
    "fails",
)

MOST_PARAMETERS, MOST_CLASSES, MOST_DRAWS = 80_000_000, 4, 5
NUDGE = 1 + torch.finfo(torch.float32).eps
TOLERANCE = 1e-3
"""Of the largest value, in float32."""

_MODELS = Path(transformers.__file__).parent / "models"
_HEADS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


class Result(NamedTuple):
    outcome: str
    note: str


class _Unstable(Exception):
    """On some inputs a deep random model magnifies rounding ten thousand times, and a comparison says nothing."""


def model_types() -> list[str]:
    """Those with a model class, and whose code looks its attention function up."""
    files = _MODELS.glob("*/modeling_*.py")
    folders = {file.parent.name for file in files if "ALL_ATTENTION_FUNCTIONS" in file.read_text("utf-8")}
    names = configuration_auto.CONFIG_MAPPING_NAMES
    return [name for name in names if configuration_auto.model_type_to_module_name(name) in folders and _classes(name)]


def _classes(model_type: str) -> list[type[PreTrainedModel]]:
    """Those that the auto classes would load come first."""
    folder = configuration_auto.model_type_to_module_name(model_type)
    files = sorted(_MODELS.glob(f"{folder}/modeling_*.py"))
    modules = [importlib.import_module(f"transformers.models.{folder}.{file.stem}") for file in files]
    if name := _particular(model_type).model_class:
        return [getattr(module, name) for module in modules if hasattr(module, name)]
    config_class, usual = configuration_auto.CONFIG_MAPPING[model_type], [head.get(model_type) for head in _HEADS]
    classes = [
        found
        for module in modules
        for found in vars(module).values()
        if isinstance(found, type) and issubclass(found, PreTrainedModel)
        if found.config_class is config_class and found.forward is not PreTrainedModel.forward
    ]
    return sorted(classes, key=lambda found: [*usual, found.__name__].index(found.__name__))


def _particular(model_type: str) -> Particular:
    return PARTICULARS.get(model_type, Particular())


def run(model_type: str) -> Result:
    try:
        eager, settings, inputs = _runnable(model_type)
    except Exception as error:
        return Result(NOT_BUILT, _describe(error))
    try:
        for seed in range(1, MOST_DRAWS):
            with contextlib.suppress(_Unstable):
                return _compared(eager, settings, inputs)
            torch.manual_seed(seed)
            inputs = _inputs(eager)
        return _compared(eager, settings, inputs)
    except Exception as error:
        return Result(_outcome_of(error), _describe(error))


def _compared(eager: PreTrainedModel, settings: Settings, inputs: Inputs) -> Result:
    def twin(implementation: str, gain: float = 1.0) -> PreTrainedModel:
        model = _build(type(eager), settings, implementation)
        weights = eager.state_dict().items()
        model.load_state_dict({name: value * gain if value.is_floating_point() else value for name, value in weights})
        return model

    calls, checked, outcome = _counted_calls(), [], MATCHES
    is_felt = False
    ours, reference = twin("csr"), _particular(eager.config.model_type).reference
    for name, check in _checks(eager, inputs):
        try:
            expected = check(eager)
        except Exception:  # as where a model cannot have a static cache
            continue
        if (gap := _error(found := check(ours), expected)) > TOLERANCE:
            if _error(check(twin(reference, NUDGE)), expected) > TOLERANCE / 10:
                raise _Unstable(f"rounding its weights changes eager attention's {name}")
            with _zeros_for_blind_queries(eager):
                is_explained = _error(found, check(eager)) <= TOLERANCE
            if not is_explained:
                return Result(DIFFERS, f"in {name}, by {gap:.1e}")
            outcome = BUT_FOR_BLIND
        with _misplaced_values():
            is_felt = is_felt or _error(check(ours), found) > TOLERANCE
        checked.append(name)
    beside = "" if reference == "eager" else f", beside {reference}"
    return Result(
        UNUSED if not next(calls) else outcome if is_felt else UNFELT,
        f"{type(eager).__name__}{beside}: {', '.join(checked)}",
    )


def _misplaced_values() -> contextlib.AbstractContextManager[Any]:
    """A control: each key gets its neighbour's value."""
    attend = attention.sparse_attention

    def wrong(query: Tensor, key: Tensor, value: Tensor, pattern: Any, **options: Any) -> Any:
        return attend(query, key, value.roll(1, 2), pattern, **options)

    return mock.patch.object(attention, "sparse_attention", wrong)


def _zeros_for_blind_queries(model: PreTrainedModel) -> contextlib.AbstractContextManager[Any]:
    """Eager attention gives a query whose mask hides every key the mean of all values, those of later tokens too."""
    file = sys.modules[type(model).__module__]
    attend: Any = getattr(file, "eager_attention_forward", None)

    def zeroed(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        (out, weights), mask = attend(module, query, key, value, attention_mask, **options), attention_mask
        return out if mask is None else out * (mask > torch.finfo(mask.dtype).min).any(3).mT[..., None], weights

    return mock.patch.object(file, "eager_attention_forward", zeroed) if attend else contextlib.nullcontext()


def _outcome_of(error: Exception) -> str:
    return REFUSES if isinstance(error, NotImplementedError) and "attn_implementation=" in str(error) else FAILS


def _counted_calls() -> Iterator[int]:
    register()
    attend, calls = AttentionInterface()["csr"], itertools.count()
    AttentionInterface.register("csr", lambda *inputs, **options: (next(calls), attend(*inputs, **options))[1])
    return calls


def _runnable(model_type: str) -> tuple[PreTrainedModel, Settings, Inputs]:
    """The first small model that runs with eager attention. Raises what went wrong first."""
    errors: list[Exception] = []
    own = _particular(model_type)
    for model_class in _classes(model_type)[:MOST_CLASSES]:
        for settings in small_configs(configuration_auto.CONFIG_MAPPING[model_type], own.given, own.kept):
            try:
                model = _completed(partial(_build, model_class, settings, own.reference))
                return model, settings, _inputs(model)
            except Exception as error:
                errors.append(error.with_traceback(None))
    raise errors[0]


def _completed(attempt: Callable[[], Any]) -> Any:
    """Gives a class of configuration the `ABSENT` settings that the attempt turns out to read."""
    while True:
        try:
            return attempt()
        except AttributeError as error:
            owner, name = type(error.obj), error.name
            if not issubclass(owner, PreTrainedConfig) or name not in ABSENT or hasattr(owner, name):
                raise
            setattr(owner, name, ABSENT[name])


def _inputs(model: PreTrainedModel) -> Inputs:
    errors: list[Exception] = []
    make = _particular(model.config.model_type).inputs
    for inputs in [make(model.config)] if make else candidates(model):
        try:
            if _completed(partial(_outputs, model, inputs))[0].isfinite().all():
                return inputs
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors[0] if errors else ValueError("it takes none of the inputs that the sweep can make")


def _build(model_class: Any, settings: Settings, implementation: str) -> PreTrainedModel:
    def make() -> PreTrainedModel:
        config = model_class.config_class(**copy.deepcopy(settings))
        return model_class._from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()

    with torch.device("meta"):
        if (count := make().num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = make()
    for module in model.modules():  # the usual weights are so small that all keys would score alike
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight, std=module.in_features**-0.5)
    return model


def _checks(eager: PreTrainedModel, inputs: Inputs) -> Iterator[tuple[str, Callable[[Any], list[Tensor]]]]:
    yield "outputs", lambda model: _outputs(model, inputs)
    yield "gradients", lambda model: _gradients(model, inputs)
    if eager.can_generate():
        prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
        prompt |= text(pad_left=not eager.config.is_encoder_decoder) if "input_ids" in inputs else {}
        yield "generate", lambda model: _logits(model, prompt, None)
        yield "static cache", lambda model: _logits(model, prompt, "static")


def _forward(model: PreTrainedModel, inputs: Inputs) -> list[Tensor]:
    """The floating tensors among the outputs."""
    torch.manual_seed(0)  # some models draw masks or noise
    found = _particular(model.config.model_type).call(model, **{name: value.clone() for name, value in inputs.items()})
    if isinstance(found, dict):  # only eager attention gives its weights
        found = [value for name, value in found.items() if not name.endswith("attentions")]
    found = [found] if isinstance(found, Tensor) else found
    found = [tensor for item in found for tensor in (item if isinstance(item, (tuple, list)) else [item])]
    return [tensor for tensor in found if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()]


_outputs = torch.no_grad()(_forward)


def _gradients(model: PreTrainedModel, inputs: Inputs) -> list[Tensor]:
    """As one vector, since some are zero but for rounding."""
    outputs = [output for output in _forward(model, inputs) if output.requires_grad]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = torch.autograd.grad(outputs, parameters, list(map(torch.randn_like, outputs)), materialize_grads=True)
    return [torch.cat([gradient.flatten() for gradient in found])]


def _logits(model: Any, prompt: Inputs, cache: str | None) -> list[Tensor]:
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True, "cache_implementation": cache}
    options |= {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
    return list(model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True).logits)


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest, as a share of each tensor's largest value, wherever eager attention's is finite."""

    def one(ours: Tensor, theirs: Tensor) -> float:
        ours, theirs = (tensor.where(theirs.isfinite(), 0) for tensor in (ours, theirs))
        return float(((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30)).nan_to_num(torch.inf))

    return max(itertools.starmap(one, zip(found, expected, strict=True)))


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
