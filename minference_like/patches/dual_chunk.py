"""Dual Chunk Attention (An et al., "Training-Free Long-Context Scaling of Large Language Models"), as in Qwen2.5-1M.

With C = chunk_size - local_size, a key at p is rotated to p mod C. A query with r = p mod C is rotated to r for its own
chunk, to min(r + C, chunk_size) for the one before and to min(2C - 1, chunk_size) for earlier ones, under one softmax.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2.modeling_qwen2 import rotate_half

from ..errors import UnsupportedModelError
from .run import Run, Step

Region = tuple[Tensor, int, int, int]  # Rotated queries, the first one's column, and a range of key columns.


@dataclass(frozen=True)
class DualChunk:
    chunk_size: int
    period: int  # C
    original: int

    @classmethod
    def of(cls, config: Any) -> "DualChunk | None":
        given = getattr(config, "dual_chunk_attention_config", None)
        if not given:
            return None
        size, local = given.get("chunk_size"), given.get("local_size")
        if not (isinstance(size, int) and isinstance(local, int) and 0 <= local < size):
            raise UnsupportedModelError(
                f"dual_chunk_attention_config is {given}. It needs a chunk_size above its local_size."
            )
        if (kind := config.rope_parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise UnsupportedModelError(
                f"Dual Chunk Attention does not combine with {kind} RoPE. Remove one from the config."
            )
        return cls(size, size - local, given.get("original_max_position_embeddings") or 0)

    def is_within_first(self, run: Run) -> bool:
        return run.length - min(run.padding.starts) <= self.period

    def no_rotation(self, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Tables that leave queries and keys as they are, for us to rotate."""
        return torch.ones_like(tables[0]), torch.zeros_like(tables[1])

    def _rotate(self, step: Step, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table[:, None].to(x.device) for table in step.run.patch.part("rotary")(x[:, :1, :1], positions))
        return x * cos + rotate_half(x) * sin

    def rotate_own(self, step: Step, x: Tensor) -> Tensor:
        """Rotate a chunk to its positions within their dual chunks. They count from each row's first token."""
        positions = torch.arange(step.start, step.start + x.shape[2], device=x.device)[None]
        if step.run.padding.valid is not None:
            positions = positions - torch.tensor(step.run.padding.starts[step.rows], device=x.device)[:, None]
        return self._rotate(step, x, positions % self.period)

    def prepare(self, step: Step, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Scale both for the context's length, and rotate the keys."""
        lengths = step.run.padding.counts[step.rows]
        if self.original and max(lengths) > self.original:
            factors = [1 + 0.1 * math.log(max(length / self.original, 1)) for length in lengths]
            factor = (
                factors[0] if len(set(factors)) == 1 else torch.tensor(factors, device=q.device)[:, None, None, None]
            )
            q, k = (q * factor).to(q.dtype), (k * factor).to(k.dtype)
        return q, self.rotate_own(step, k)

    def _regions(self, step: Step, q: Tensor, first: int, start: int) -> Iterator[Region]:
        within = (first - start) % self.period
        own, r = first - within, torch.arange(within, within + q.shape[2], device=q.device)[None]
        yield self._rotate(step, q, r), first, own, first + q.shape[2]
        if own > start:
            yield self._rotate(step, q, (r + self.period).clamp(max=self.chunk_size)), first, own - self.period, own
        if own - self.period > start:
            far = torch.full_like(r[:, :1], min(2 * self.period - 1, self.chunk_size))
            yield self._rotate(step, q, far), first, start, own - self.period

    def regions(self, step: Step, q: Tensor, first: int, start: int) -> Iterator[Iterator[Region]]:
        """For each run of queries that lies in one dual chunk, the regions of keys that it attends to."""
        at = 0
        while at < q.shape[2]:
            count = self.period - (first + at - start) % self.period
            yield self._regions(step, q[:, :, at : at + count], first + at, start)
            at += count
