"""A refusal for the models that pick their attention layer from a table of their own, such as GIT and SAM's encoder.

They would raise a bare `KeyError` while they are built. transformers has no hook for that, so this wraps the method
that checks an implementation's name. It does nothing for names that are not ours.
"""

import functools
import sys
from typing import Any, NoReturn

from transformers import PreTrainedModel


@functools.cache
def refuse_in_tables(name: str) -> None:
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def checked(model: PreTrainedModel, *args: Any, **keywords: Any) -> str:
        if (chosen := check(model, *args, **keywords)) == name:
            for table in _tables(type(model)):
                table.setdefault(name, functools.partial(_refuse, name))
        return chosen

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[assignment]


def _tables(model: type) -> list[dict[str, Any]]:
    files = [vars(sys.modules[base.__module__]) for base in model.__mro__ if base.__module__ in sys.modules]
    found = [value for members in files for key, value in members.items() if key.endswith("ATTENTION_CLASSES")]
    return [table for table in found if isinstance(table, dict)]


def _refuse(name: str, config: Any, *args: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        f"the layers of {type(config).__name__} have attention code of their own, so they cannot attend over a "
        "pattern; load the model with attn_implementation='eager', or only that part, as in "
        f"attn_implementation={{'': {name!r}, 'vision_config': 'eager'}} for a vision encoder"
    )
