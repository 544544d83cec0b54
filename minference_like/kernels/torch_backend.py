"""Attention in plain PyTorch, for CPUs, XPU, MPS and old cards. It gathers the listed keys and skips the rest."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .library import cpu_sdpa
from .masks import END, BlockList, Mask, query_blocks
from .merge import Partial, merge, nothing, wide

HIDDEN = -1e30  # The bias of a hidden key. It is finite, so that a row of them shows in the log-sum-exp.
_SCORES = 2**24  # Scores held at once.
_GATHERED = {"cpu": 2**20}  # Key elements gathered at once: on a CPU, few enough to stay in its cache.


def _bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(allowed.shape, HIDDEN, dtype=wide(dtype), device=allowed.device).masked_fill_(allowed, 0.0)


def matmul_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Partial:
    """Tiled matrix products under an online softmax, for devices without a kernel that gives the log-sum-exp."""
    dtype, kv_heads = wide(q.dtype), k.shape[1]
    rows = (q.to(dtype) * scale).reshape(q.shape[0], kv_heads, -1, q.shape[-1])
    step = min(max(64, _SCORES // q.shape[:-1].numel()), 8192)

    def tile(keys: slice) -> Partial:
        scores = (rows @ k[:, :, keys].to(dtype).mT).view(*q.shape[:-1], -1)
        if bias is not None:
            scores += bias[..., keys]
        out = scores.softmax(-1).view(*rows.shape[:-1], -1) @ v[:, :, keys].to(dtype)
        return out.view(*q.shape[:-1], -1), scores.logsumexp(-1)

    return merge(tile(slice(start, start + step)) for start in range(0, k.shape[2], step))


def _biased(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Partial:
    return cpu_sdpa(q, k, v, scale, False, bias) if q.device.type == "cpu" else matmul_attention(q, k, v, scale, bias)


def _clear_unseen(out: Tensor, lse: Tensor) -> Partial:
    unseen = lse < HIDDEN / 2
    return out.masked_fill_(unseen[..., None], 0.0), lse.masked_fill(unseen, -torch.inf)


def dense(q: Tensor, k: Tensor, v: Tensor, start: int, scale: float, mask: Mask) -> Partial:
    """Attention under `mask` to keys that begin at position `start`, in tiles that skip what no query sees."""
    rows, results = 256, []
    step = max(rows, _SCORES // 4 // (q.shape[0] * min(rows, q.shape[2])))

    def tile(part: Tensor, first: int, low: int, high: int) -> Partial:
        q_pos = torch.arange(first, first + part.shape[2], device=q.device)
        allowed = mask.allows(q_pos[:, None], torch.arange(low, high, device=q.device))[None, None]
        if mask.valid is not None:
            allowed = allowed & mask.valid[:, None, None, low:high]
        keys = slice(low - start, high - start)
        return _clear_unseen(*_biased(part, k[:, :, keys], v[:, :, keys], scale, _bias(allowed, q.dtype)))

    for index, part in enumerate(q.split(rows, 2)):
        first = mask.offset + index * rows
        low, high = max(start, first - mask.window + 1), min(start + k.shape[2], first + part.shape[2])
        tiles = (tile(part, first, at, min(at + step, high)) for at in range(low, high, step))
        results.append(merge(tiles) if low < high else nothing(part, v.shape[-1]))
    outs, lses = zip(*results, strict=True)
    return results[0] if len(results) == 1 else (torch.cat(outs, 2), torch.cat(lses, 2))


def _batches(counts: list[int], room: int) -> Iterator[slice]:
    """Split descending list lengths into runs of about equal length, with at most `room` entries in a run."""
    at, stop = 0, sum(count > 0 for count in counts)
    while at < stop:
        end = min(at + 2, stop)  # In pairs, which keeps two threads busy.
        while end < stop and (end + 2 - at) * counts[at] <= room and counts[end] >= 0.9 * counts[at] - 1:
            end = min(end + 2, stop)
        yield slice(at, end)
        at = end


def _gather(x: Tensor, starts: Tensor, span: int) -> Tensor:
    """From [tokens, width], the spans at `starts` [lists, entries], as [lists, 1, entries * span, width]."""
    spans = x.unfold(0, span, 1).mT
    return spans.index_select(0, starts.flatten()).view(starts.shape[0], 1, -1, x.shape[-1])


class _Head:
    """One KV head of one row. `q` is [lists, heads of a list, rows, width]; each list belongs to one query block."""

    def __init__(self, q: Tensor, q_pos: Tensor, k: Tensor, v: Tensor, start: int, scale: float, mask: Mask) -> None:
        self.q, self.q_pos, self.k, self.v, self.start, self.scale, self.mask = q, q_pos, k, v, start, scale, mask

    def whole(self, lists: Tensor, starts: Tensor, span: int, ragged: bool) -> Partial:
        """Spans that every query of the block sees in full: no mask but for the ends of shorter lists."""
        used = starts < END
        bias = _bias(used.repeat_interleave(span, 1), self.q.dtype)[:, None, None] if ragged else None
        at = (starts - self.start).mul_(used)
        q = self.q.index_select(0, lists)
        out, lse = _biased(
            q.flatten(1, 2)[:, None], _gather(self.k, at, span), _gather(self.v, at, span), self.scale, bias
        )
        return out.reshape(*q.shape[:-1], -1), lse.reshape(q.shape[:-1])

    def partly(self, lists: Tensor, starts: Tensor, span: int, ragged: bool) -> Partial:
        """Spans that the diagonal, a window, padding or the end of the keys runs through."""
        k_pos = (starts[..., None] + torch.arange(span, dtype=starts.dtype, device=starts.device)).flatten(1)
        inside = k_pos.clamp(self.start, self.start + len(self.k) - 1)
        there = inside == k_pos if self.mask.valid is None else (inside == k_pos) & self.mask.valid[inside]
        allowed = self.mask.allows(self.q_pos[lists][:, :, None], k_pos.masked_fill(~there, END)[:, None])
        k, v = _gather(self.k, inside - self.start, 1), _gather(self.v, inside - self.start, 1)
        bias = _bias(allowed, self.q.dtype)[:, None]
        return _clear_unseen(*_biased(self.q.index_select(0, lists), k, v, self.scale, bias))

    def walk(self, blocks: BlockList, masked: bool) -> Partial:
        out, lse = nothing(self.q, self.v.shape[-1])
        starts = blocks.starts.flatten(0, -2)
        lengths, order = (starts < END).sum(-1).sort(descending=True)
        counts, starts = lengths.tolist(), starts[order]
        room = _GATHERED.get(self.q.device.type, 2**25) // (blocks.span * self.k.shape[-1])
        for batch in _batches(counts, room):
            longest, lists = counts[batch.start], order[batch]
            attend = self.partly if masked else self.whole
            part, part_lse = attend(lists, starts[batch, :longest], blocks.span, counts[batch.stop - 1] < longest)
            out.index_copy_(0, lists, part.to(out.dtype))
            lse.index_copy_(0, lists, part_lse)
        return out, lse


def _by_need_of_mask(
    blocks: BlockList, mask: Mask, queries: int, start: int, stop: int
) -> list[tuple[BlockList, bool]]:
    """Split the entries that matter into those seen in full and those that need a mask."""
    starts, span = blocks.starts, blocks.span
    first, last = (x[:, None].int() for x in query_blocks(mask.offset, queries, blocks.rows, starts.device))
    ends = starts + span
    touched = (ends > (first - mask.window + 1).clamp(min=start)) & (starts <= last.clamp(max=stop - 1))
    whole = (starts >= (last - mask.window + 1).clamp(min=start)) & (ends <= (first + 1).clamp(max=stop))
    whole &= ((last - starts < mask.local) | (ends <= mask.sink)) & (mask.valid is None)
    kinds = [(whole, False), (touched & ~whole, True)]
    return [(BlockList.from_keep(keep, span, blocks.rows, starts), masked) for keep, masked in kinds if keep.any()]


def listed(q: Tensor, k: Tensor, v: Tensor, start: int, scale: float, mask: Mask, blocks: BlockList) -> Partial:
    """Attention under `mask` to the keys that `blocks` lists."""
    (batch, heads, queries, _), kv_heads, rows = q.shape, k.shape[1], blocks.rows
    kinds = _by_need_of_mask(blocks, mask, queries, start, start + k.shape[2])
    if not kinds:
        return nothing(q, v.shape[-1])
    lead, count = mask.offset % rows, blocks.starts.shape[2]
    lists = max(1, blocks.starts.shape[1] // kv_heads)  # For each KV head.
    if count * rows > queries:
        q = F.pad(q, (0, 0, lead, count * rows - lead - queries))
    q_pos = (torch.arange(count * rows, dtype=torch.int32, device=q.device) + mask.offset - lead).view(count, rows)
    q_pos = q_pos.repeat(lists, 1)
    shape = (batch, kv_heads, lists, heads // kv_heads // lists, count, rows)
    out, lse = q.new_empty(*shape, v.shape[-1]), q.new_empty(shape, dtype=wide(q.dtype))
    for row in range(batch):
        valid = None if mask.valid is None else mask.valid[row]
        rule = Mask(mask.offset, mask.window, mask.sink, mask.local, valid)
        for index, group in enumerate(q[row].unflatten(0, (kv_heads, lists, -1))):
            tiled = group.unflatten(2, (count, rows)).transpose(1, 2).flatten(0, 1).contiguous()
            head = _Head(tiled, q_pos, k[row, index], v[row, index], start, scale, rule)
            own = ((kind.starts.expand(batch, kv_heads * lists, -1, -1)[row], masked) for kind, masked in kinds)
            part, part_lse = merge(
                head.walk(BlockList(starts[index * lists : (index + 1) * lists], blocks.span, rows), masked)
                for starts, masked in own
            )
            out[row, index] = part.unflatten(0, (lists, count)).transpose(1, 2)
            lse[row, index] = part_lse.unflatten(0, (lists, count)).transpose(1, 2)
    real = slice(lead, lead + queries)
    return out.view(batch, heads, count * rows, -1)[:, :, real], lse.view(batch, heads, -1)[:, :, real]
