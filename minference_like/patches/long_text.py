"""Refusing a text that cannot fit before it is encoded, which takes about 150 bytes of memory for each character."""

from typing import Any

from .. import chat
from ..errors import DoesNotFitError
from .planning import longest_prompt
from .state import Patch

_SLICE = 2**16  # Characters that are encoded at a time.


def check_length(patch: Patch, tokenizer: Any, text: str) -> None:
    """Count its tokens slice by slice, and stop as soon as they are too many. The call's plan has the last word."""
    if len(text) <= _SLICE or (most := longest_prompt(patch)) >= len(text):
        return
    tokens = 0
    for start in range(0, len(text), _SLICE):
        tokens += len(chat.encode(tokenizer, text[start : start + _SLICE]))
        if tokens > 1.01 * most + 64:
            raise DoesNotFitError(
                f"The text has about {tokens * len(text) // min(len(text), start + _SLICE):,} tokens, and at most "
                f"{most:,} fit in the memory that there is. What would help: a shorter text; kv='int8', 'int4' or "
                "'snapkv' (lossy); more memory, or a larger max_memory."
            )
