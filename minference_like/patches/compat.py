"""What differs between the supported versions of Transformers."""

import inspect
from typing import Any

from transformers import LlamaModel

CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def take_cache(kwargs: dict[str, Any]) -> Any:
    """Remove the cache from a call's keywords, under either name."""
    found = [kwargs.pop(name) for name in (CACHE, "past_key_values") if name in kwargs]
    return next((cache for cache in found if cache is not None), None)
