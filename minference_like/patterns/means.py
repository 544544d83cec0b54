"""Block means of queries and keys, which several selectors estimate from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.masks import BLOCK
from ..kernels.merge import wide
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


def key_means(context: Context, size: int = BLOCK) -> Tensor:
    """The mean key of every block. Whole blocks are remembered from one chunk to the next."""
    known: Tensor | None = context.memo.get(f"means{size}")
    parts = [] if known is None else [known[:, :, : context.keys // size]]
    done = sum(part.shape[2] for part in parts) * size
    if done < context.keys:
        for start, k, _ in context.source.cut(done, context.keys).tiles(size * 512):
            real = None if context.valid is None else context.valid[:, None, start : start + k.shape[2], None]
            parts.append(block_mean(k if real is None else k * real, size))
    means = torch.cat(parts, 2)
    context.memo[f"means{size}"] = means[:, :, : context.keys // size]
    return means


def mass_before(shares: Tensor) -> Tensor:
    """For each entry of the last dimension, the sum of those that rank above it."""
    ordered, order = shares.sort(descending=True)
    return torch.empty_like(shares).scatter_(-1, order, ordered.cumsum(-1) - ordered)
