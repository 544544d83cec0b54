"""What belongs to one cache as a whole: its layers, the plan that placed them, and the running generation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import recurrent
from .base import Policy
from .layer import CacheLayer

_ATTRIBUTE = "_minference_like"


@dataclass
class Generation:
    """What `generate` knows and a single forward call does not."""

    max_new_tokens: int | None = None
    chunk_tokens: int = 0  # `prefill_chunk_size`, for each row.
    prompt_length: int | None = None  # Known once the prompt has run. Every later call is decoding, however long.

    def tokens_to_come(self, length: int) -> int | None:
        if self.max_new_tokens is None:
            return None
        return max(0, (self.prompt_length or length) + self.max_new_tokens - length)


class Checkpoint(NamedTuple):
    length: int
    states: dict[int, recurrent.Snapshot]


@dataclass
class CacheState:
    """`attention` and `recurrent` hold layers of the cache, by the index of the model's layer."""

    attention: dict[int, CacheLayer] = field(default_factory=dict)
    recurrent: dict[int, Any] = field(default_factory=dict)
    adopted: tuple[list[Any], Policy, Any] | None = None  # The cache's layers, the policy and the model's layout then.
    generation: Generation | None = None
    chunk_size: int = 0
    planned_for: tuple[int, int] = (0, 0)  # The rows, and the length up to which decoding needs no new plan.
    first_width: int | None = None  # Qwen-1: the columns of the first prompt, which fix how all keys are rotated.

    @classmethod
    def of(cls, cache: Any) -> "CacheState":
        """It lives on the cache, so it is copied and freed with it."""
        return vars(cache).get(_ATTRIBUTE) or vars(cache).setdefault(_ATTRIBUTE, cls())  # type: ignore[no-any-return]

    @property
    def length(self) -> int:
        return next(iter(self.attention.values())).store.length

    def held_bytes(self, on_host: bool) -> int:
        states = 0 if on_host else sum(map(recurrent.state_bytes, self.recurrent.values()))
        return states + sum(layer.store.held_bytes(on_host) for layer in self.attention.values())

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.length, {index: recurrent.snapshot(layer) for index, layer in self.recurrent.items()})

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Forget the tokens that came after the checkpoint, however far each layer got with them."""
        for layer in self.attention.values():
            layer.store.link.drain()
            layer.truncate(checkpoint.length)
        for index, saved in checkpoint.states.items():
            recurrent.restore(self.recurrent[index], saved)
