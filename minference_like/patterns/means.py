"""Block means of queries, keys and values, which several selectors estimate from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.masks import BLOCK
from ..kernels.merge import wide
from ..kernels.pieces import Piece
from .base import Context


def in_blocks(x: Tensor, size: int, offset: int = 0, fill: float = 0.0) -> Tensor:
    """Cut dimension 2, whose first position is `offset`, at multiples of `size`. The outer blocks are padded."""
    lead = offset % size
    trail = -(lead + x.shape[2]) % size
    if lead or trail:
        x = F.pad(x, (0, 0) * (x.dim() - 3) + (lead, trail), value=fill)
    return x.unflatten(2, (-1, size))


def block_mean(x: Tensor, size: int, offset: int = 0) -> Tensor:
    """Padding counts as zeros."""
    return in_blocks(x, size, offset).mean(3, dtype=wide(x.dtype)).to(x.dtype)


def key_means(context: Context, size: int = BLOCK) -> Piece:
    """The mean key and value of every block. Whole blocks are remembered from one chunk to the next."""
    known: Piece | None = context.memo.get(f"means{size}")
    done = min(known.tokens, context.keys // size) if known else 0
    parts = [known.cut(0, done).tensors()] if known and done else []
    if done * size < context.keys:
        for start, k, v in context.source.cut(done * size, context.keys).tiles(size * 512):
            if context.valid is not None:
                real = context.valid[:, None, start : start + k.shape[2], None]
                k, v = k * real, v * real
            parts.append([block_mean(k, size), block_mean(v, size)])
    keys, values = (torch.cat(column, 2) for column in zip(*parts, strict=True))
    whole = context.keys // size
    context.memo[f"means{size}"] = Piece(keys[:, :, :whole], values[:, :, :whole])
    return Piece(keys, values)
