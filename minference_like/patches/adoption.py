"""Putting our layers into the caller's cache object, so that it grows in place as it does with a stock model."""

import sys
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer

from ..caches import Policy
from ..caches.exact import Exact, Offload
from ..caches.layer import CacheLayer
from ..caches.recurrent import HybridLayer, LinearCacheView
from ..caches.state import CacheState
from ..errors import UnsupportedCallError
from ..kernels.masks import END
from .spec import LayerSpec, ModelSpec

_CONVERTIBLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    CacheLayer,
    HybridLayer,
)


def new_cache(spec: ModelSpec, with_layers: bool = False) -> Any:
    """An empty cache of the class that the model asks for. A stock model needs it `with_layers`."""
    own = getattr(sys.modules[type(spec.decoder).__module__], "MiniMaxCache", None)
    return DynamicCache(config=spec.config if with_layers else None) if own is None else own()


def stores_alike(a: Policy, b: Policy) -> bool:
    """Whether two policies differ at most in where they keep tokens."""

    def essence(policy: Policy) -> Policy:
        plain = isinstance(policy, Offload) or type(policy) is Policy
        return Exact() if plain else replace(policy, offload=False, host_attention=None)

    return essence(a) == essence(b)


def _converted(old: Any, blank: Any, policy: Policy, spec: LayerSpec, layers: int) -> CacheLayer:
    """`old` is the cache's layer, if it has one, and `blank` the one that a new cache would have."""
    length = 0 if old is None else old.get_seq_length()
    evicts = policy.would_evict(length, layers)
    if isinstance(old, CacheLayer):
        exact = not (old.store.policy.rounds or old.evicted_at or policy.rounds or evicts)
        if stores_alike(old.store.policy, policy) or (exact and old.store.length):
            old.store.place_by(policy)
            old.window = old.window if old.store.length else spec.window
            return old
        if old.store.length:
            raise UnsupportedCallError(
                f"This cache was filled under {old.store.policy}, and the model is now patched with {policy}. "
                "Patch with the earlier kv options, or start from an empty cache."
            )
    layer = CacheLayer(policy, spec.window, spec.latent)
    if spec.recurrent:
        layer = HybridLayer(old if isinstance(old, LinearAttentionLayer) else blank, policy, spec.window, spec.latent)
    if getattr(old, "record_past", False):
        CacheLayer.activate_past_recording(layer)
    if length:
        if evicts:
            raise UnsupportedCallError(
                "An evicting cache chooses its tokens while it reads the first prompt, so it cannot take over a stock "
                "model's cache that is past its budget. Start from an empty one."
            )
        layer.store.move(on_host=policy.offload)
        device = old.device if policy.offload and old.keys.is_cpu else old.keys.device  # Stock may have offloaded it.
        layer.take_over(old.keys.to(device), old.values.to(device), length)
    return layer


def _check(cache: Any, spec: ModelSpec, count: int) -> None:
    plain = isinstance(cache, Cache) and type(cache).update is Cache.update
    pairs = list(zip(cache.layers, spec.layers, strict=False)) if plain else []
    if not plain or any(layer.stores_kv and type(old) not in _CONVERTIBLE for old, layer in pairs):
        raise UnsupportedCallError(
            f"A patched model keeps its own cache inside a plain DynamicCache, and cannot use this "
            f"{type(cache).__name__}. Pass DynamicCache() or no cache; to quantise it, patch with kv='int8' or 'int4'."
        )
    # A cache that was made without a config ends at the last layer that has written to it.
    if cache.layers and not max(spec.last_readers) < len(cache.layers) <= count:
        raise UnsupportedCallError(
            f"The cache has {len(cache.layers)} layers and the model {len(spec.layers)}. Pass this model's cache."
        )
    for old, layer in pairs:
        if layer.stores_kv and min(getattr(old, "sliding_window", END), END) < layer.window:
            raise UnsupportedCallError(
                f"The cache has a sliding window of {old.sliding_window}, which this model's attention does not have. "
                "Set config.sliding_window to None, or pass DynamicCache()."
            )


def adopt(cache: Any, spec: ModelSpec, policy: Policy) -> CacheState:
    """Layers that store keys and values become ours. All others stay Transformers' own."""
    if isinstance(cache, Cache):
        state = CacheState.of(cache)
        if (state.offloads or cache.offloading) and not policy.offload:
            policy = replace(policy, offload=True)
        if state.adopted == (cache.layers, policy, spec.layout):
            return state
    uniform = all(layer.stores_kv and not layer.recurrent for layer in spec.layers)
    blanks = [None] * len(spec.layers) if uniform else DynamicCache(config=spec.config).layers
    _check(cache, spec, len(blanks))
    layers: list[Any] = []
    for layer, blank in zip(spec.layers, blanks, strict=False):
        old = cache.layers[layer.index] if layer.index < len(cache.layers) else None
        if layer.stores_kv:
            own = policy if layer.index in spec.lossy_layers else policy.exact()
            layers.append(_converted(old, blank, own, layer, len(spec.layers)))
        else:
            layers.append(old if type(old) is type(blank) else blank)
    if hasattr(cache, "linear_cache"):
        view = LinearCacheView(layers)
        for index, held in enumerate(cache.linear_cache):
            if isinstance(held, Tensor):
                view[index] = held
        cache.linear_cache = view
    cache.layers, state = layers, CacheState.of(cache)
    state.attention = {x.index: layers[x.index] for x in spec.layers if x.stores_kv}
    state.recurrent = {x.index: layers[x.index] for x in spec.layers if x.recurrent}
    state.adopted, state.planned_for = (list(layers), policy, spec.layout), (0, 0)
    return state
