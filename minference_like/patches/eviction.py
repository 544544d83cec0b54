"""Applying an evicting cache's choice as a layer ends, so that the full cache never exists."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.pieces import Piece, Source
from ..patterns import Context
from .run import Run, Step


def watch(step: Step, q: Tensor, scale: float) -> None:
    """Keep those of the chunk's queries that the policy will score keys with."""
    run = step.run
    first = max(0, run.length - step.layer.store.policy.queries_needed())
    if "queries" not in step.memo:
        step.memo["queries"] = q.new_empty(run.batch, q.shape[1], run.length - first, q.shape[3]), scale
    if (stop := step.start + q.shape[2]) > first:
        start = max(first, step.start)
        step.memo["queries"][0][step.rows, :, start - first : stop - first] = q[:, :, start - step.start :]


def _take(source: Source, positions: Tensor, targets: list[Tensor]) -> None:
    """Copy each KV head's `positions` of a one-row source into `targets`."""
    for piece in source.on_card():
        inside = ((positions >= piece.start) & (positions < piece.stop))[..., None]
        index = (positions - piece.start).clamp(0, piece.tokens - 1)[..., None]
        for target, x in zip(targets, piece.tensors(), strict=True):
            target.copy_(torch.where(inside, x[0].gather(1, index.expand(-1, -1, x.shape[3])), target))


def evict(run: Run, index: int, memo: dict[Any, Any]) -> None:
    """Each row's kept tokens move up to the end of its columns, which makes the rest look like left padding."""
    layer, length = run.layers[index], run.length
    store = layer.store
    if not store.policy.evicts or layer.evicted_at:
        return
    (q, scale), whole = memo["queries"], store.source()
    sources = [whole.rows(row, 1).from_zero(start, length) for row, start in enumerate(run.padding.starts)]
    chosen = []
    for row, (source, count) in enumerate(zip(sources, run.padding.counts, strict=True)):
        last = q[row : row + 1, :, max(0, q.shape[2] - count) :]
        context = Context(last, source, count - last.shape[2], scale, run.engine, index)
        kept = store.policy.keep(context, len(run.layers)) if count else None
        chosen.append(torch.arange(count, device=q.device).expand(whole.kv_heads, -1) if kept is None else kept)
    counts = [positions.shape[1] for positions in chosen]
    if counts == run.padding.counts:
        return
    most = max(counts)
    tail: Piece = whole.pieces[0].map(lambda x: q.new_zeros(run.batch, x.shape[1], most, x.shape[3]))
    for row, (source, positions) in enumerate(zip(sources, chosen, strict=True)):
        _take(source, positions, [x[row, :, most - counts[row] :] for x in tail.tensors()])
    store.sealed, store.tail = [], replace(tail, start=length - most, on_host=False)
    layer.evicted_at, layer.row_starts = length, [length - count for count in counts]
