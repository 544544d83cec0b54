"""The steps of `reference.py` on a CPU. Scoring and the cut are vector kernels, and the other steps stay in PyTorch."""

import torch
from torch import Tensor

from .. import vector
from ..attention.vector import scoring_arguments
from ..masks import Mask
from ..pieces import Piece
from .reference import FORCED, Budget, Choice, Chunk, normalise, products, rank, sample

__all__ = ["choose", "normalise", "products", "rank", "sample", "score"]


def score(
    q: Tensor, positions: Tensor, k: Tensor, start: int, scale: float, chunk: Chunk, valid: Tensor | None, table: Tensor
) -> None:
    without_values = Piece(k, 0, start)
    mask = Mask(chunk.offset, valid=valid, softcap=chunk.softcap)
    vector.run("score_probes", scoring_arguments(q, [without_values], scale, mask), positions, table)


def choose(levels: Tensor, chunk: Chunk, budget: Budget, dtype: torch.dtype) -> Choice:
    batch, lists, query_blocks, _ = levels.shape
    starts = levels.new_empty(batch, lists, query_blocks, budget.entries(chunk, lists), dtype=torch.int32)
    skipped = levels.new_empty(levels.shape, dtype=torch.bool)
    counts = levels.new_empty(batch, lists, query_blocks, dtype=torch.int64)
    rooms = budget.rooms(levels)
    vector.run("cut", levels, rooms, budget.sharing(lists), budget.level, FORCED, starts, skipped, counts)
    return Choice.of(starts, skipped, counts, chunk, dtype)
