"""Copies of a cache that share its keys and values, and going back to an earlier length in such a copy."""

import copy
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..kernels.pieces import Piece
from . import recurrent
from .state import CacheState


def fork(cache: Any, copies_tail: bool = False) -> Any:
    """A cache with the same tokens, which grows on its own. No call may be running on `cache`.

    They share sealed pieces, which are never written to. Recurrent states are copied. A tail is sealed as it is, or
    with `copies_tail` it is copied, so that a quantised cache can still round it later.
    """
    shared: dict[int, Any] = {}
    for layer in CacheState.of(cache).attention.values():
        if not copies_tail:
            layer.store.seal(as_it_is=True)
        shared |= {id(x): x for x in (*layer.store.sealed, layer.up_projection)}
        shared[id(layer.store.index)] = None  # It grows in place, so the fork makes its own when it needs one.
    return copy.deepcopy(cache, shared)


class Snapshot(NamedTuple):
    """What cropping cannot bring back: recurrent states, and the tokens in sliding windows."""

    length: int
    states: dict[int, recurrent.Snapshot]
    windows: dict[int, list[Piece]]

    @classmethod
    def of(cls, state: CacheState) -> "Snapshot":
        sliding = {index: layer for index, layer in state.attention.items() if layer.is_sliding}
        for layer in sliding.values():
            layer.slide()
            layer.store.seal(as_it_is=True)
        states = {index: recurrent.snapshot(layer) for index, layer in state.recurrent.items()}
        return cls(state.length, states, {index: list(layer.store.sealed) for index, layer in sliding.items()})

    def tensors(self) -> list[Tensor]:
        held = [x for pieces in self.windows.values() for piece in pieces for x in piece.tensors()]
        return held + [x for x in tree_leaves(self.states) if isinstance(x, Tensor)]


def can_crop(state: CacheState, length: int) -> bool:
    """Whether the cache can go back to that length without a snapshot."""
    layers = state.attention.values()
    return not state.recurrent and all(x.store.first <= max(0, length - x.window + 1) for x in layers)


def go_back(state: CacheState, length: int, snapshot: Snapshot | None) -> None:
    for index, layer in state.attention.items():
        if snapshot is not None and index in snapshot.windows:
            layer.store.fill(list(snapshot.windows[index]), layer.store.device, sealed=True)
        else:
            layer.truncate(length)
    for index, saved in snapshot.states.items() if snapshot is not None else ():
        recurrent.restore(state.recurrent[index], saved)
