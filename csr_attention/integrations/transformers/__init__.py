"""Attention over a pattern as an `attn_implementation` for Hugging Face transformers."""

try:
    import transformers.masking_utils  # noqa: F401
except ImportError as error:
    raise ImportError("this module needs transformers 5; run: pip install 'csr_attention[transformers]'") from error

from .attention import register
from .context import Context

__all__ = ["Context", "register"]
