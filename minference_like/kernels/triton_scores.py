"""The Triton kernel behind `block_mass`. A program takes one query block of one head; no query's scores leave it."""

import triton
import triton.language as tl


@triton.jit
def _scores(
    q_rows,
    real,
    outlines,
    m_t,
    blocks,
    seen,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    scores = tl.zeros([ROWS, TILE], tl.float32)
    for at in range(0, WIDTH, STEP):
        channels = (at + tl.arange(0, STEP))[None, :]
        q = tl.load(q_rows + channels, mask=real[:, None] & (channels < WIDTH), other=0.0)
        places, there = outlines + blocks[:, None] * m_t + channels, (blocks < seen)[:, None] & (channels < WIDTH)
        mean, spread = tl.load(places, mask=there, other=0.0), tl.load(places + WIDTH, mask=there, other=0.0)
        scores = tl.dot(q, tl.trans(mean), scores, input_precision="ieee")
        scores = tl.dot(tl.abs(q), tl.trans(spread), scores, input_precision="ieee")
    return tl.where((blocks < seen)[None, :], scores, -float("inf"))


@triton.jit(do_not_specialize=["queries", "offset", "key_blocks"])
def mass_kernel(
    q, outlines, mass, scale, queries, offset, key_blocks, q_b, q_h, q_t, m_b, m_h, m_t,
    GROUP_HEADS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    block, head, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    token = block * ROWS - offset % ROWS + tl.arange(0, ROWS)
    real = (token >= 0) & (token < queries)
    q_rows = q + batch * q_b + head * q_h + token.to(tl.int64)[:, None] * q_t
    outlines += batch * m_b + head // GROUP_HEADS * m_h
    mass += ((batch * tl.num_programs(1) + head) * tl.num_programs(0) + block) * key_blocks
    seen = tl.minimum(offset // ROWS + block + 1, key_blocks)

    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for first in range(0, seen, TILE):
        scores = _scores(q_rows, real, outlines, m_t, first + tl.arange(0, TILE), seen, WIDTH, STEP, ROWS, TILE) * scale
        new_best = tl.maximum(best, tl.max(scores, 1))
        total = total * tl.exp2(best - new_best) + tl.sum(tl.exp2(scores - new_best[:, None]), 1)
        best = new_best

    weight = tl.where(real, 1.0 / (total * total), 0.0) / tl.sum(real.to(tl.float32), 0)
    for first in range(0, seen, TILE):
        blocks = first + tl.arange(0, TILE)
        scores = _scores(q_rows, real, outlines, m_t, blocks, seen, WIDTH, STEP, ROWS, TILE) * scale
        tl.store(mass + blocks, tl.sum(tl.exp2(2 * (scores - best[:, None])) * weight[:, None], 0), mask=blocks < seen)
