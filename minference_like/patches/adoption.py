"""Putting our layers into the caller's cache object, so that it grows in place as it does with a stock model."""

from dataclasses import replace
from typing import Any

from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from ..caches import Policy
from ..caches.exact import Exact, Offload
from ..caches.layer import CacheLayer
from ..errors import UnsupportedCallError
from ..kernels.masks import END


def stores_alike(a: Policy, b: Policy) -> bool:
    """Whether two policies differ at most in where they keep tokens."""

    def essence(policy: Policy) -> Policy:
        return Exact() if isinstance(policy, Offload) else replace(policy, offload=False, host_attention=None)

    return essence(a) == essence(b)


def _converted(old: Any, policy: Policy, window: int, latent: bool) -> CacheLayer:
    if isinstance(old, CacheLayer):
        if stores_alike(old.store.policy, policy):
            old.store.policy = policy
            return old
        if old.store.length:
            raise UnsupportedCallError(
                f"This cache was filled under {old.store.policy}, and the model is now patched with {policy}. "
                "Patch with the earlier kv options, or start from an empty cache."
            )
    layer = CacheLayer(policy, window, latent)
    if getattr(old, "record_past", False):
        layer.activate_past_recording()
    if length := old.get_seq_length() if old is not None else 0:
        if policy.evicts:
            raise UnsupportedCallError(
                "An evicting cache cannot take over a stock model's cache. Start from an empty one."
            )
        piece = layer.as_piece(old.keys, old.values, length - old.keys.shape[2])
        layer.store.tail, layer.store.length, layer.store.device = (
            piece.map(lambda x: x.detach()),
            length,
            old.keys.device,
        )
        layer.store.seal(as_it_is=not policy.rounds)
    return layer


def adopt(cache: Any, policy: Policy, windows: tuple[int, ...], latent: bool) -> list[CacheLayer]:
    layers = getattr(cache, "layers", None)
    if (
        layers
        and len(layers) == len(windows)
        and all(type(x) is CacheLayer and x.store.policy is policy for x in layers)
    ):
        return layers
    plain = isinstance(cache, Cache) and type(cache).update is Cache.update and not cache.offloading
    if not plain or any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer, CacheLayer) for x in cache.layers):
        raise UnsupportedCallError(
            "A patched model keeps its own cache inside a plain DynamicCache, and cannot "
            f"use this {type(cache).__name__}. "
            "Pass no cache and no cache_implementation; to offload or quantise it, patch with kv='offload' or 'int8'."
        )
    if len(cache.layers) not in (0, len(windows)):
        raise UnsupportedCallError(
            f"The cache has {len(cache.layers)} layers and the model {len(windows)}. Pass this model's cache."
        )
    for old, window in zip(cache.layers, windows, strict=False):
        if min(getattr(old, "sliding_window", END), END) < window:
            raise UnsupportedCallError(
                f"The cache has a sliding window of {old.sliding_window}, which this model's attention does not have. "
                "Set config.sliding_window to None, or pass DynamicCache()."
            )
    olds = list(cache.layers) or [None] * len(windows)
    cache.layers = [_converted(old, policy, window, latent) for old, window in zip(olds, windows, strict=True)]
    return cache.layers
