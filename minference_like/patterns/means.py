"""Block means of queries, keys and values, which several selectors estimate from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.masks import BLOCK
from ..kernels.merge import wide
from .base import Context

OUTLINES = "outlines"  # Where a context's memo keeps `block_outlines`.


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


def _summaries(
    context: Context, name: str, size: int, summarise: Callable[[Tensor, Tensor, Tensor | None, int], Tensor]
) -> Tensor:
    """One vector for every block of keys. Whole blocks are remembered from one chunk to the next.

    `summarise` takes keys and values that are zero on padding, the mask of real tokens if there is one, and `size`.
    """
    parts = [context.memo[name][:, :, : context.keys // size]] if name in context.memo else []
    done = sum(part.shape[2] for part in parts) * size
    if done < context.keys:
        for start, k, v in context.source.cut(done, context.keys).tiles(size * 128):
            real = None if context.valid is None else context.valid[:, None, start : start + k.shape[2], None]
            parts.append(summarise(k, v, None, size) if real is None else summarise(k * real, v * real, real, size))
    found = torch.cat(parts, 2)
    context.memo[name] = found[:, :, : context.keys // size]
    return found


def _key_means(k: Tensor, v: Tensor, real: Tensor | None, size: int) -> Tensor:
    return block_mean(k, size)


def key_means(context: Context, size: int = BLOCK) -> Tensor:
    return _summaries(context, f"means{size}", size, _key_means)


def _std_mean(blocks: Tensor) -> tuple[Tensor, Tensor]:
    if blocks.device.type != "cpu":
        return torch.std_mean(blocks, 3, correction=0)
    mean = blocks.mean(3, keepdim=True, dtype=wide(blocks.dtype))  # PyTorch's one pass is not vectorised on a CPU.
    return (blocks - mean).square_().mean(3).sqrt_().to(blocks.dtype), mean[:, :, :, 0].to(blocks.dtype)


def outline_width(width: int, value_width: int) -> int:
    """The share of real tokens is repeated until the width is a multiple of 8, as tensor cores want it."""
    return (2 * width + value_width) // 8 * 8 + 8


def _outline(k: Tensor, v: Tensor, real: Tensor | None, size: int) -> Tensor:
    spread, keys = _std_mean(in_blocks(k, size))
    shares = k.new_ones(()) if real is None else real.to(k.dtype)
    if real is not None or k.shape[2] % size:
        shares = block_mean(shares.expand(*k.shape[:3], 1), size)
    shares = shares.expand(*keys.shape[:3], outline_width(k.shape[3], v.shape[3]) - 2 * k.shape[3] - v.shape[3])
    return torch.cat([spread, keys, in_blocks(v, size).mean(3), shares], -1)


def block_outlines(context: Context) -> Tensor:
    """[batch, KV heads, blocks, ...]: the standard deviation of each block's keys, their mean, the mean of its values,
    and its share of real tokens. Padding, and what a short block lacks, count as zeros."""
    return _summaries(context, OUTLINES, BLOCK, _outline)


def mass_before(shares: Tensor) -> Tensor:
    """For each entry of the last dimension, the sum of those that rank above it."""
    ordered, order = shares.sort(descending=True)
    return torch.empty_like(shares).scatter_(-1, order, ordered.cumsum(-1) - ordered)
