"""Copies of a cache that share its keys and values."""

import copy
from typing import Any

from .state import CacheState


def fork(cache: Any) -> Any:
    """A cache with the same tokens, which grows on its own. Only recurrent states are copied.

    Both caches then hold sealed pieces alone, which are never written to. No call may be running on `cache`.
    """
    shared: dict[int, Any] = {}
    for layer in CacheState.of(cache).attention.values():
        layer.store.seal(as_it_is=True)
        shared |= {id(x): x for x in (*layer.store.sealed, layer.up_projection)}
        shared[id(layer.store.index)] = None  # It grows in place, so the fork makes its own when it needs one.
    return copy.deepcopy(cache, shared)
