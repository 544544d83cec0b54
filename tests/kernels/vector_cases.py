"""Seeded random problems for the vector kernels, with awkward shapes and views."""

import random
from dataclasses import replace

import pytest
import torch
from support import ON_VECTORS

from minference_like.kernels import vector
from minference_like.kernels.masks import END, BlockList, Mask, cdiv
from minference_like.kernels.packed import pack
from minference_like.kernels.pieces import Piece

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HEAD_DIMS = [1, 5, 16, 24, 32, 48, 64, 80, 128, 130]
pytestmark = ON_VECTORS


@pytest.fixture(params=vector.EXTENSION.instruction_sets or [None])
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(vector, "EXTENSION", vector.EXTENSION._replace(instruction_sets=(request.param,)))


def chooser(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def awkward_view(x, choose):
    """The same numbers in other memory. Whatever lies between them is NaN, so reading it spoils the result."""
    kind = choose.choice(["as it is", "tokens first", "spaced", "strided channels"])
    if kind == "tokens first":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if kind == "spaced":
        room = x.new_full([size + 2 for size in x.shape], torch.nan)
        return room[1:-1, 1:-1, 1:-1, 1:-1].copy_(x)
    if kind == "strided channels":
        return x.new_full((*x.shape, 2), torch.nan)[..., 0].copy_(x)
    return x


def _mask(choose, batch, queries, keys):
    offset = choose.choice([keys - queries, keys - queries, choose.randrange(keys + 70)])
    mask = Mask(max(offset, 0), softcap=choose.choice([None, None, 1.5, 50.0]))
    if choose.random() < 0.3:
        mask = replace(mask, window=choose.choice([1, 17, 64, 200]))
    if choose.random() < 0.3:
        mask = replace(mask, sink=choose.choice([0, 3, 70]), local=choose.choice([1, 40, 150]))
    if choose.random() < 0.3:
        mask = replace(mask, valid=torch.rand(batch, keys) > choose.choice([0.02, 0.4, 0.98]))
    return mask


def _lists(choose, q, k, v, mask):
    batch, heads, queries, head_dim = q.shape
    span = choose.choice([1, 1, 7, 32, 64, 64, 128])
    rows = choose.choice([1, 32, 64, 64, 128])
    query_blocks = cdiv(mask.offset % rows + queries, rows)
    lists = choose.choice([1, k.shape[1], heads, heads // 2 if heads == 4 * k.shape[1] else 1])
    entries = cdiv(k.shape[2], span) + 1
    keep = torch.rand(choose.choice([1, batch]), lists, query_blocks, entries) < choose.choice([0.0, 0.1, 0.5, 1.0])
    starts = torch.arange(entries) * span - choose.choice([0, 0, choose.randrange(span)])
    blocks = BlockList.from_keep(keep, span, rows, starts)
    if choose.random() < 0.6:
        return blocks
    counts = torch.randint(0, 3, (batch, max(lists, k.shape[1]), query_blocks, 1)) * 50.0
    means = torch.randn(*counts.shape[:3], head_dim + v.shape[3])
    return replace(blocks, unread=torch.cat([means * counts, counts], 3))


def _quantised(choose, piece):
    """The piece as a cut through a longer quantised one, so that it begins within a group."""
    bits, floating = choose.choice([(8, False), (4, False), (2, False), (8, True)])
    group = choose.choice([4, 12, 32])
    skip = choose.randrange(min(group, piece.start + 1))

    def packed(x, per_channel):
        longer = torch.nn.functional.pad(x, (0, 0, skip, -(skip + x.shape[2]) % group))
        return pack(longer, bits, group, per_channel, floating).narrow(2, skip, x.shape[2])

    values = piece.stored_values
    return Piece(packed(piece.keys, True), values if isinstance(values, int) else packed(values, False), piece.start)


def attention_problem(seed, dtype):
    """The queries, the pieces of the keys, the mask and the lists."""
    choose = chooser(seed)
    batch = choose.choice([1, 1, 2, 3])
    kv_heads = choose.choice([1, 2, 3])
    group = choose.choice([1, 2, 3, 4, 7])
    queries = choose.choice([1, 1, 2, 3, 8, 17, 63, 64, 65, 131])
    keys = choose.choice([1, 63, 64, 65, 200, 333] + [1100, 1700] * (queries < 9))
    head_dim = choose.choice(HEAD_DIMS)
    value_dim = choose.choice([head_dim, head_dim, choose.choice(HEAD_DIMS)])
    q = torch.randn(batch, kv_heads * group, queries, head_dim).to(dtype)
    k = torch.randn(batch, kv_heads, keys, head_dim).to(dtype)
    v = torch.randn(batch, kv_heads, keys, value_dim).to(dtype)
    mask = _mask(choose, batch, queries, keys)
    blocks = _lists(choose, q, k, v, mask) if choose.random() < 0.6 else None
    is_latent = value_dim <= head_dim and choose.random() < 0.2
    whole = Piece(awkward_view(k, choose), value_dim if is_latent else awkward_view(v, choose))
    pieces = whole.split(choose.choice([END, END, 50, 128]))
    if choose.random() < 0.3:
        pieces = [_quantised(choose, piece) for piece in pieces[:-1] or pieces] + pieces[1:][-1:]
    return awkward_view(q, choose), pieces, mask, blocks
