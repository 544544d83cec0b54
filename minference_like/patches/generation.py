"""Wrappers around `generate`, which tell the cache how long it will run and which calls are decoding."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache

from ..caches.state import CacheState, Generation, Transaction
from ..errors import InputError, UnsupportedCallError, warn
from .adoption import adopt, new_cache
from .changes import follow_changes
from .compat import CACHE, find_cache
from .state import Patch


def _repeats_cache(cache: Cache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the prompt begins with the cached tokens. A caller who passes only new ones passes a longer mask."""
    given = (*(kwargs.get(name) for name in ("inputs_embeds", "input_ids", "inputs")), *args[:1])
    prompt, mask = next((x for x in given if isinstance(x, Tensor)), None), kwargs.get("attention_mask")
    if prompt is None or prompt.dim() < 2 or not (past := int(cache.get_seq_length())):
        return False
    if isinstance(mask, Tensor) and mask.shape[-1] != prompt.shape[1]:
        return False
    if prompt.shape[1] <= past:
        raise InputError(
            f"The prompt has {prompt.shape[1]:,} tokens and the cache {past:,}, so there is nothing new to read. "
            "Pass the cached tokens and at least one more, or crop the cache."
        )
    return True


def generate(original: Callable[..., Any], patch: Patch, *args: Any, **kwargs: Any) -> Any:
    """If it fails, the caller's cache is as it was. It ends for that cache, and for the one that is returned."""
    if not patch.active:
        return original(*args, **kwargs)
    cache, config, output = find_cache(kwargs), patch.spec.config, None
    depth = vars(config).get("num_hidden_layers")
    recorded = any(getattr(layer, "record_past", False) for layer in getattr(cache, "layers", ()))
    try:
        with Transaction(cache):
            if isinstance(cache, Cache):
                CacheState.of(cache).generation = Generation(repeats_cache=_repeats_cache(cache, args, kwargs))
            output = original(*args, **kwargs)
        return output
    except BaseException:
        if depth is not None:  # Drafting by early exit lowers it, and puts it back only after a success.
            config.num_hidden_layers = depth
        if isinstance(cache, Cache) and not recorded:
            CacheState.of(cache).stop_recording()
        raise
    finally:
        for value in (cache, *(output.values() if isinstance(output, dict) else ())):
            if isinstance(value, Cache):
                CacheState.of(value).generation = None


def prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Prompt lookup and assisted decoding would feed the cached tokens a second time."""
    cache = kwargs.get(CACHE)
    if kwargs.get("next_sequence_length", 0) is None and isinstance(cache, Cache):
        state = CacheState.of(cache)
        if state.generation and state.generation.repeats_cache and state.generation.prompt_length is None:
            embeds = kwargs.get("inputs_embeds")
            kwargs["next_sequence_length"] = (args[0] if embeds is None else embeds).shape[1] - state.length
    return original(*args, **kwargs)


def _take_implementation(config: Any) -> bool:
    """Remove `cache_implementation` from the config. Returns whether it asks for offloading."""
    name = config.cache_implementation
    if name in ("quantized", "paged"):
        raise UnsupportedCallError(
            f"A patched model keeps its own cache, so it cannot use cache_implementation={name!r}. "
            "Pass cache_implementation=None; to quantise the cache, patch with kv='int8' or 'int4'."
        )
    if name not in ("dynamic", "offloaded"):
        warn(
            f"Under cache_implementation={name!r}, a patched model gives the same tokens, but its cache still grows as "
            "needed and its steps are not compiled. Pass cache_implementation=None."
        )
    config.cache_implementation = None
    return bool(name.startswith("offloaded"))


def prepare_cache(
    original: Callable[..., Any], patch: Patch, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """`config` is `generate`'s own copy of the generation config."""
    if not patch.active:
        return original(config, model_kwargs, *args, **kwargs)
    follow_changes(patch)
    offloads = config.cache_implementation and model_kwargs.get(CACHE) is None and _take_implementation(config)
    # Stock's chunked prefill is wrong for dynamic RoPE and would evict too early, so we do the chunking.
    chunk_tokens, config.prefill_chunk_size = config.prefill_chunk_size or 0, None
    result = original(config, model_kwargs, *args, **kwargs)
    if model_kwargs.get(CACHE) is None and config.use_cache:  # MiniMax leaves making its cache to the first call.
        model_kwargs[CACHE] = new_cache(patch.spec)
    if (cache := model_kwargs.get(CACHE)) is not None:
        if offloads:
            CacheState.of(cache).offloads = True
        state = adopt(cache, patch.spec, patch.options.policy)
        repeats_cache = bool(state.generation and state.generation.repeats_cache)
        state.generation = Generation(config.max_new_tokens, chunk_tokens, repeats_cache)
    elif chunk_tokens:
        warn("prefill_chunk_size has no effect with use_cache=False. Patch with chunk_size= instead.")
    return result
