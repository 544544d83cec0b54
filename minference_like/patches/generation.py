"""Wrappers around `generate`, which tell the cache how long it will run and which calls are decoding."""

from collections.abc import Callable
from typing import Any

from transformers import Cache

from ..caches.state import CacheState, Generation
from ..errors import UnsupportedCallError, warn
from .adoption import adopt, new_cache
from .compat import CACHE
from .state import Patch


def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The generation ends for each cache that outlives this call: the caller's, and the one that is returned."""
    output = None
    try:
        output = original(*args, **kwargs)
        return output
    finally:
        for value in (*kwargs.values(), *(output.values() if isinstance(output, dict) else ())):
            if isinstance(value, Cache):
                CacheState.of(value).generation = None


def prepare_cache(
    original: Callable[..., Any], patch: Patch, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """`config` is `generate`'s own copy of the generation config."""
    if not patch.active:
        return original(config, model_kwargs, *args, **kwargs)
    if config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedCallError(
            "A patched model keeps its own cache, so it cannot use "
            f"cache_implementation={config.cache_implementation!r}. "
            "Pass cache_implementation=None; to offload or quantise the cache, patch with kv='offload' or 'int8'."
        )
    # Stock's chunked prefill is wrong for dynamic RoPE and would evict too early, so we do the chunking.
    generation, config.prefill_chunk_size = Generation(config.max_new_tokens, config.prefill_chunk_size or 0), None
    result = original(config, model_kwargs, *args, **kwargs)
    if model_kwargs.get(CACHE) is None and config.use_cache:  # MiniMax leaves making its cache to the first call.
        model_kwargs[CACHE] = new_cache(patch.spec)
    if model_kwargs.get(CACHE) is not None:
        adopt(model_kwargs[CACHE], patch.spec, patch.options.policy).generation = generation
    elif generation.chunk_tokens:
        warn("prefill_chunk_size has no effect with use_cache=False. Patch with chunk_size= instead.")
    return result
