"""Block means of queries and keys, which several selectors estimate from."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.masks import BLOCK
from ..kernels.merge import wide
from .base import Context

_OPTIMISM = 4.0  # Standard deviations, shared among the channels. Larger values helped retrieval on SmolLM2.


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


def _summaries(context: Context, size: int, summarise: Callable[[Tensor, int], Tensor]) -> Tensor:
    """One vector for every block of keys. Whole blocks are remembered from one chunk to the next."""
    name = f"{summarise.__name__}{size}"
    parts = [context.memo[name][:, :, : context.keys // size]] if name in context.memo else []
    done = sum(part.shape[2] for part in parts) * size
    if done < context.keys:
        for start, k, _ in context.source.cut(done, context.keys).tiles(size * 128):
            real = None if context.valid is None else context.valid[:, None, start : start + k.shape[2], None]
            parts.append(summarise(k if real is None else k * real, size))
    found = torch.cat(parts, 2)
    context.memo[name] = found[:, :, : context.keys // size]
    return found


def key_means(context: Context, size: int = BLOCK) -> Tensor:
    return _summaries(context, size, block_mean)


def _mean_and_spread(k: Tensor, size: int) -> Tensor:
    if short := -k.shape[2] % size:  # Filled with its own mean, since zeros would look like spread.
        k = torch.cat([k, k[:, :, short - size :].mean(2, keepdim=True).expand(-1, -1, short, -1)], 2)
    blocks = k.unflatten(2, (-1, size)).to(wide(k.dtype))
    mean = blocks.mean(3, keepdim=True)
    spread = (blocks - mean).square_().mean(3).sqrt_() * (_OPTIMISM / k.shape[3] ** 0.5)
    return torch.cat([mean[:, :, :, 0], spread], -1).to(k.dtype)


def key_outlines(context: Context) -> Tensor:
    """Each block's mean key, followed by how far its best key may lie from that in each channel."""
    return _summaries(context, BLOCK, _mean_and_spread)


def mass_before(shares: Tensor) -> Tensor:
    """For each entry of the last dimension, the sum of those that rank above it."""
    ordered, order = shares.sort(descending=True)
    return torch.empty_like(shares).scatter_(-1, order, ordered.cumsum(-1) - ordered)
