"""Running a pattern on one chunk, and counting what it read."""

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.devices import is_fake
from ..kernels.masks import BLOCK, END, Mask
from ..kernels.merge import Partial, merge
from .base import Context, Pattern, Selection


def _dense_keys(queries: int, keys: int) -> int:
    """Keys that the first `queries` positions read in whole causal blocks, where there are `keys` keys."""
    blocks = -(-keys // BLOCK)
    full = min(queries // BLOCK, blocks)
    return BLOCK * (BLOCK * full * (full + 1) // 2 + (queries - full * BLOCK) * min(full + 1, blocks))


class Tally:
    """Keys read beside keys that dense attention reads. The sums stay on their devices until `density` is asked for."""

    def __init__(self) -> None:
        self.dense = 0
        self.read_densely = 0
        self.read: dict[torch.device, Tensor] = {}

    def add(self, context: Context, selection: Selection | None) -> None:
        batch, heads, queries, _ = context.q.shape
        dense = _dense_keys(context.offset + queries, context.keys) - _dense_keys(context.offset, context.keys)
        self.dense += batch * heads * dense
        if selection is None:
            self.read_densely += batch * heads * dense
            return
        for blocks in selection.lists:
            first, last = context.query_blocks(blocks.rows)
            entries = (blocks.starts <= last.clamp(max=context.keys - 1)[:, None].int()).sum(-1)
            sharing = batch * heads // entries.shape[:2].numel()
            read = (entries * (last - first + 1)).sum() * (blocks.span * sharing)
            self.read[read.device] = read + self.read.get(read.device, 0)

    @property
    def density(self) -> float:
        if any(map(is_fake, self.read.values())):
            return float("nan")
        read = self.read_densely + sum(int(count) for count in self.read.values())
        return min(1.0, read / self.dense) if self.dense else 1.0


def _selected(pattern: Pattern | None, context: Context, window: int, tally: Tally) -> Partial:
    selection = pattern.select(context) if pattern else None
    tally.add(context, selection)
    if selection is None:
        mask = Mask(context.offset, window, valid=context.valid)
        return context.engine.attend(context.q, context.source, context.scale, mask)
    mask = Mask(context.offset, window, selection.sink, selection.local, context.valid)
    return merge(
        context.engine.attend(context.q, context.source, context.scale, mask, blocks) for blocks in selection.lists
    )


def _with_tail(pattern: Pattern, context: Context, window: int, tally: Tally) -> Partial:
    queries = context.q.shape[2]
    cut = min(max(context.prompt_end - pattern.dense_tail() - context.offset, 0), queries)
    if cut in (0, queries):
        return _selected(pattern if cut else None, context, window, tally)
    body = replace(context, q=context.q[:, :, :cut], source=context.source.cut(0, context.offset + cut))
    tail = replace(context, q=context.q[:, :, cut:], offset=context.offset + cut)
    (out, lse), (tail_out, tail_lse) = _selected(pattern, body, window, tally), _selected(None, tail, window, tally)
    return torch.cat([out, tail_out], 2), torch.cat([lse, tail_lse], 2)


def attend(pattern: Pattern, context: Context, tally: Tally, window: int = END) -> Partial:
    """Attention under `pattern`."""
    parts = pattern.parts(context)
    if len(parts) == 1:
        return _with_tail(parts[0][0], context, window, tally)
    q, source = context.q, context.source
    group = q.shape[1] // source.kv_heads
    out = q.new_empty(*q.shape[:-1], source.pieces[0].values.shape[3])
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    for part, heads in parts:  # Heads that differ in kind run apart, on a view of the KV head that they share.
        assert heads is not None
        kv_head = heads[0] // group
        own = replace(
            context, q=q[:, heads], source=source.head(kv_head), memo=context.memo.setdefault(f"head{kv_head}", {})
        )
        result = _with_tail(part, own, window, tally)
        out[:, heads], lse[:, heads] = result[0].to(out.dtype), result[1].float()
    return out, lse
