"""The caches of earlier requests, from which a new request takes the longest start that it shares."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..caches import forks, recurrent
from ..caches.forks import Snapshot
from ..caches.state import CacheState
from ..kernels.pieces import SEGMENT
from ..memory.placement import Spare

_MOST_ENTRIES, _MOST_SNAPSHOTS = 64, 8


def _common_start(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    differing = (a[:length] != b[:length]).nonzero()
    return int(differing[0]) if len(differing) else length


def _held(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    """The bytes behind the tensors. What several share counts once."""
    storages = {id(storage): (x.device, storage) for x in tensors for storage in [x.untyped_storage()]}
    held: Counter[torch.device] = Counter()
    for device, storage in storages.values():
        held[device] += storage.nbytes()
    return held


@dataclass(eq=False)
class Entry:
    """A cache, and the tokens in it. While a request runs on it, `ids` goes on beyond them."""

    ids: Tensor
    cache: Any
    salt: str | None = None  # Only requests with the same salt share it.
    snapshots: list[Snapshot] = field(default_factory=list)  # By length.

    @property
    def state(self) -> CacheState:
        return CacheState.of(self.cache)

    def reach(self, shared: int) -> int:
        """The longest length, of at most `shared`, that this cache can go back to."""
        if shared == len(self.ids) or forks.can_crop(self.state, shared):
            return shared
        return max((x.length for x in self.snapshots if x.length <= shared), default=0)

    def tokens(self, start: int = 0) -> Iterator[Tensor]:
        """Those of the pieces that begin at `start` or later."""
        for layer in self.state.attention.values():
            for piece in layer.store.buffers().pieces:
                yield from piece.tensors() if piece.start >= start else ()

    def tensors(self) -> Iterator[Tensor]:
        yield from self.tokens()
        for layer in self.state.recurrent.values():
            yield from recurrent.tensors(layer)
        for snapshot in self.snapshots:
            yield from snapshot.tensors()

    def tighten(self) -> None:
        for layer in self.state.attention.values():
            layer.store.tighten()

    def take_snapshot(self) -> None:
        """If there are then too many, the one that saves the least reading goes. The latest two stay."""
        self.snapshots = [*(x for x in self.snapshots if x.length < self.state.length), Snapshot.of(self.state)]
        if len(self.snapshots) > _MOST_SNAPSHOTS:
            lengths = [0, *(x.length for x in self.snapshots[:-2])]
            del self.snapshots[min(range(len(lengths) - 1), key=lambda at: lengths[at + 1] - lengths[at])]


@dataclass
class Match:
    source: Entry | None = None
    length: int = 0  # Of the start that can be reused.
    shared: int = 0  # The longest start that any entry shares, whether or not it can go back there.


class Prefixes:
    """Entries share their common tokens without copies. The least recently used go first.

    Args:
        size: The most bytes that they may take together, if that is less than the memory plan allows.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self.entries: list[Entry] = []  # The latest is last.

    @property
    def bytes(self) -> int:
        return _held(x for entry in self.entries for x in entry.tensors()).total()

    def find(self, ids: Tensor, salt: str | None) -> Match:
        """The last token is never reused, since its logits are needed."""
        best = Match()
        for entry in reversed(self.entries):
            shared = _common_start(entry.ids, ids[:-1]) if entry.salt == salt else 0
            best.shared = max(best.shared, shared)
            if (length := entry.reach(shared)) > best.length:
                best.source, best.length = entry, length
        return best

    def branch(self, match: Match, ids: Tensor, spare: Spare) -> Entry:
        """A cache of the matching tokens for a request to run on, with `spare` left for all others."""
        source, length = match.source, match.length
        assert source is not None
        match.source = None  # So that it is freed if it is dropped.
        snapshots = [x for x in source.snapshots if x.length <= length]
        entry = Entry(ids, forks.fork(source.cache, copies_tail=True), source.salt, snapshots)
        if length < len(source.ids):
            forks.go_back(entry.state, length, None if forks.can_crop(entry.state, length) else snapshots[-1])
        is_small_part = 2 * length < len(source.ids)  # A view of it would keep all of the source alive.
        if not is_small_part:  # A shared system message alone is no use of the source.
            self.entries.remove(source)
            self.entries.append(source)
        del source
        if not self.make_room(spare, entry, shares=not is_small_part) or is_small_part or spare.spills:
            entry.tighten()
        return entry

    def make_room(self, spare: Spare, running: Entry | None = None, shares: bool = True) -> bool:
        """Drop entries until the rest fits. False if the running one's snapshots and unused memory alone do not.

        The plan has counted the running entry's tokens. Unless it `shares` them, it is about to copy them.
        """
        if spare.spills:  # A layer that leaves the GPU frees nothing while another entry holds it.
            self.entries.clear()
        while not self._fit(spare, running if shares else None):
            if not self.entries:
                return False
            del self.entries[0]
        return True

    def _fit(self, spare: Spare, running: Entry | None) -> bool:
        others = [x for entry in self.entries for x in entry.tensors()]
        if running is None:
            held = _held(others)
        else:
            held = _held([*others, *running.tokens(), *(x for each in running.snapshots for x in each.tensors())])
            for x in running.tokens():
                held[x.device] -= x.nbytes
            # Its short last pieces may be joined to the new tokens, while another entry still holds them.
            shared = {id(storage): storage for x in others for storage in [x.untyped_storage()]}
            for x in running.tokens(running.state.length - SEGMENT):
                held[x.device] += x.nbytes * (id(x.untyped_storage()) in shared)
        return all(size <= spare.room.get(device, 0) for device, size in held.items())

    def keep(self, entry: Entry, start: int, idle: Spare) -> None:
        """After a request, which added the tokens from `start` on."""
        state = entry.state
        entry.ids, state.columns = entry.ids[: state.length].clone(), None
        state.stop_recording()
        for layer in state.attention.values():
            layer.slide()
            layer.store.pack_away()
            layer.store.tighten(start)
        held = [x for x in self.entries if x.salt == entry.salt]
        covered = [x for x in held if _common_start(x.ids, entry.ids) == len(x.ids) and forks.can_crop(state, 0)]
        self.entries = [*(x for x in self.entries if x not in covered), entry][-_MOST_ENTRIES:]
        self.make_room(idle._replace(spills=False))
        if self.size is not None and _held(entry.tensors()).total() > self.size:
            self.entries = [x for x in self.entries if x is not entry]
        while self.size is not None and self.bytes > self.size:
            del self.entries[0]
