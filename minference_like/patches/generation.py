"""What `generate` knows and a single forward call does not: how long it will run, and which calls are decoding."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..errors import UnsupportedCallError
from .adoption import adopt
from .compat import CACHE
from .state import Patch


@dataclass
class Generation:
    max_new_tokens: int | None = None
    chunk_tokens: int = 0  # `prefill_chunk_size`, for each row.
    prompt_length: int | None = None
    cache_id: int | None = None

    def note(self, cache: Any, length: int) -> None:
        self.cache_id, self.prompt_length = id(cache), self.prompt_length or length

    def is_decoding(self, cache: Any) -> bool:
        """Prompt lookup checks several tokens in one call, which is no new prompt."""
        return self.cache_id == id(cache)

    def tokens_to_come(self, length: int) -> int | None:
        if self.max_new_tokens is None:
            return None
        return max(0, (self.prompt_length or length) + self.max_new_tokens - length)


GENERATION: ContextVar[Generation | None] = ContextVar("minference_like_generation", default=None)


@contextlib.contextmanager
def expecting(max_new_tokens: int | None) -> Iterator[None]:
    """Calls inside are a prompt and the decoding after it."""
    token = GENERATION.set(Generation(max_new_tokens))
    try:
        yield
    finally:
        GENERATION.reset(token)


def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with expecting(None):
        return original(*args, **kwargs)


def prepare_cache(
    original: Callable[..., Any], patch: Patch, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """`config` is `generate`'s own copy of the generation config."""
    if patch.active and (generation := GENERATION.get()) is not None:
        # Stock's chunked prefill is wrong for dynamic RoPE and would evict too early, so we do the chunking.
        generation.max_new_tokens, generation.chunk_tokens = config.max_new_tokens, config.prefill_chunk_size or 0
        config.prefill_chunk_size = None
    if patch.active and config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedCallError(
            "A patched model keeps its own cache, so it cannot use "
            f"cache_implementation={config.cache_implementation!r}. "
            "Pass cache_implementation=None; to offload or quantise the cache, patch with kv='offload' or 'int8'."
        )
    result = original(config, model_kwargs, *args, **kwargs)
    if patch.active and model_kwargs.get(CACHE) is not None:
        adopt(
            model_kwargs[CACHE],
            patch.options.policy,
            patch.family.shape(patch.base.config, 1).windows,
            patch.family.latent,
        )
    return result
