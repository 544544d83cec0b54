"""Our own selector. It needs no file for the model: each query block picks from the blocks' outlines."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OptionError
from ..kernels.masks import BlockList
from ..kernels.scores import block_mass
from ..settings import check_choice, check_int, check_number
from .base import Context, Pattern, Selection
from .means import key_outlines

PRESETS = {"accurate": 0.2, "balanced": 0.48, "fast": 1.5}
_LOCAL_BLOCKS = 2  # The diagonal and the block before it.


@dataclass(frozen=True)
class Sparse(Pattern):
    """Reads the first block, the nearest two, and those whose estimated share is above `threshold` times an even share.

    One threshold for all heads lets a diffuse head read many blocks and a sharp one few.
    """

    preset: str | None = None  # "accurate", "balanced" (the default) or "fast",
    threshold: float | None = None  # or the threshold itself,
    density: float | None = None  # or this share of each query block's keys, whatever their scores.
    n_last: int = 64  # The prompt's last queries, which usually ask the question, read everything.
    per_head: bool = False  # One list per query head, not per KV head: fewer blocks, but slower kernels.

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(option is not None for option in (self.preset, self.threshold, self.density)) > 1:
            raise OptionError("preset, threshold and density each set how much is read. Pass only one of them.")
        check_choice("preset", self.preset, (None, *PRESETS))
        check_number("threshold", self.threshold or 0, 0)
        check_number("density", self.density or 0, 0, 1)
        check_int("n_last", self.n_last, 0)
        check_choice("per_head", self.per_head, (False, True))

    def dense_tail(self) -> int:
        return self.n_last

    def _chosen(self, mass: Tensor, forced: Tensor, visible: Tensor) -> Tensor:
        if self.density is None:
            threshold = PRESETS[self.preset or "balanced"] if self.threshold is None else self.threshold
            return mass >= (threshold / visible) ** 2
        ranked = mass.masked_fill(forced, torch.inf).topk(max(1, round(mass.shape[-1] * self.density))).indices
        wanted = torch.arange(ranked.shape[-1], device=mass.device) < (visible * self.density).round()
        return torch.zeros_like(mass, dtype=torch.bool).scatter_(-1, ranked, wanted.expand_as(ranked))

    def select(self, context: Context) -> Selection:
        mass = block_mass(context.engine, context.q, key_outlines(context), context.scale, context.offset)
        if not self.per_head:
            mass = mass.unflatten(1, (context.source.kv_heads, -1)).mean(2)
        behind = context.blocks_behind()
        causal, forced = behind >= 0, behind < _LOCAL_BLOCKS
        forced[:, 0] = True
        chosen = self._chosen(mass, forced & causal, causal.sum(-1, keepdim=True))
        return Selection((BlockList.from_keep((chosen | forced) & causal),))
