"""The Triton attention kernel: a tile of query rows walks key spans under an online softmax.

Rows are (token, head) pairs, so the query heads that share a list also share each key tile that is loaded.
Lengths and positions are not specialised on, so that a growing context compiles nothing new.
"""

import triton
import triton.language as tl


@triton.jit
def _load(
    data, step, low, first, tokens, there, stride, group_stride,
    FROM: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, PER_CHANNEL: tl.constexpr,
):  # fmt: skip
    """COUNT channels of the tokens `first + tokens`, dequantised if BITS. Only `first` needs 64 bits."""
    channels = FROM + tl.arange(0, COUNT)
    inside = there[:, None]
    if FROM + COUNT > WIDTH:
        inside = inside & (channels < WIDTH)[None, :]
    rows = data + first.to(tl.int64) * stride + tokens[:, None] * stride
    if BITS == 0:
        tile = tl.load(rows + channels[None, :], mask=inside, other=0.0)
    else:
        packed = tl.load(rows + (channels // (8 // BITS))[None, :], mask=inside, other=0).to(tl.int32)
        codes = (packed >> (channels % (8 // BITS) * BITS)[None, :]) & (2**BITS - 1)
        at = (first + tokens).to(tl.int64)
        if PER_CHANNEL:
            group = (at // GROUP)[:, None] * group_stride + channels[None, :]
        else:
            group = at[:, None] * group_stride + (channels // GROUP)[None, :]
        steps = tl.load(step + group, mask=inside, other=0.0)
        lows = tl.load(low + group, mask=inside, other=0.0)
        tile = (lows.to(tl.float32) + codes.to(tl.float32) * steps.to(tl.float32)).to(steps.dtype)
    return tile


@triton.jit(
    do_not_specialize=[
        "queries", "offset", "start", "stop", "k_skip", "v_skip", "window", "sink", "local", "rows", "lead", "tiles",
        "splits", "heads", "list_b", "list_h", "list_q", "bounds_b", "bounds_h", "valid_b",
    ],
    do_not_specialize_on_alignment=["valid", "starts", "bounds"],
)  # fmt: skip
def attention_kernel(
    q, k, k_step, k_low, v, v_step, v_low, valid, starts, bounds, out, lse,
    scale, queries, offset, start, stop, k_skip, v_skip, window, sink, local, rows, lead, tiles, splits, heads,
    q_b, q_h, q_t, k_b, k_h, k_t, kg_b, kg_h, kg_t, v_b, v_h, v_t, vg_b, vg_h, vg_t,
    list_b, list_h, list_q, bounds_b, bounds_h, valid_b,
    PACK: tl.constexpr, GROUP_HEADS: tl.constexpr, SPAN: tl.constexpr, HAS_VALID: tl.constexpr,
    WIDTH: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, V_WIDTH: tl.constexpr, V_TILE: tl.constexpr,
    BITS: tl.constexpr, K_GROUP: tl.constexpr, V_GROUP: tl.constexpr, V_PER_CHANNEL: tl.constexpr,
    DESCRIPTORS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """SPAN is 0 for all keys, 1 for listed columns, else the length of the listed spans.

    The key width is split into FRONT and BACK, two powers of two. `out` is [splits, batch, queries, heads, V_WIDTH].
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # Late queries have the most keys, so they go first.
    split, tile, block = program % splits, program // splits % tiles, program // splits // tiles
    pack, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    kv_head = pack * PACK // GROUP_HEADS

    base = block * rows - lead
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head = base + row // PACK, pack * PACK + row % PACK
    real = (token >= 0) & (token < queries) & (row < rows * PACK)
    q_first = offset + tl.maximum(base + tile * BLOCK_M // PACK, 0)
    q_last = offset + tl.minimum(base + (tile * BLOCK_M + BLOCK_M - 1) // PACK, queries - 1)

    q_rows = q + batch * q_b + head[:, None] * q_h + token.to(tl.int64)[:, None] * q_t
    front = tl.arange(0, FRONT)[None, :]
    q_front = tl.load(q_rows + front, mask=real[:, None] & (front < WIDTH), other=0.0)
    if BACK > 0:
        back = FRONT + tl.arange(0, BACK)[None, :]
        q_back = tl.load(q_rows + back, mask=real[:, None] & (back < WIDTH), other=0.0)
    if not DESCRIPTORS:
        k += batch * k_b + kv_head * k_h
        v += batch * v_b + kv_head * v_h
    if BITS > 0:
        k_step += batch * kg_b + kv_head * kg_h
        k_low += batch * kg_b + kv_head * kg_h
        v_step += batch * vg_b + kv_head * vg_h
        v_low += batch * vg_b + kv_head * vg_h

    if SPAN == 0:
        lowest = tl.maximum(start, q_first - window + 1)
        steps = tl.cdiv(tl.maximum(tl.minimum(stop, q_last + 1) - lowest, 0), BLOCK_N)
    else:
        bounds += batch * bounds_b + pack * bounds_h + block * 2
        entries = tl.load(bounds + 1) - tl.load(bounds)
        starts += batch * list_b + pack * list_h + block.to(tl.int64) * list_q + tl.load(bounds)
        steps = tl.cdiv(entries * SPAN, BLOCK_N)
    share = tl.cdiv(steps, splits)

    lanes = tl.arange(0, BLOCK_N)
    best = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, V_TILE], tl.float32)
    for i in range(split * share, tl.minimum(split * share + share, steps)):
        if SPAN == 1:
            first = start * 0
            within = tl.load(starts + i * BLOCK_N + lanes, mask=i * BLOCK_N + lanes < entries, other=-1)
            tokens = within.to(tl.int64)
        else:
            if SPAN == 0:
                first = lowest + i * BLOCK_N
            else:
                first = tl.load(starts + i // (SPAN // BLOCK_N)) + i % (SPAN // BLOCK_N) * BLOCK_N
            within = lanes
            tokens = lanes
        there = (within >= start - first) & (within < stop - first)

        at = first - start + k_skip
        if DESCRIPTORS:  # Tokens outside the tensor read as zeros.
            keys = k.load([batch.to(tl.int32), kv_head.to(tl.int32), at, 0]).reshape(BLOCK_N, FRONT)
        else:
            keys = _load(k, k_step, k_low, at, tokens, there, k_t, kg_t, 0, FRONT, WIDTH, BITS, K_GROUP, True)
        scores = tl.dot(q_front, tl.trans(keys), input_precision="ieee")
        if BACK > 0:
            more = _load(k, k_step, k_low, at, tokens, there, k_t, kg_t, FRONT, BACK, WIDTH, BITS, K_GROUP, True)
            scores = tl.dot(q_back, tl.trans(more), scores, input_precision="ieee")

        end = first + BLOCK_N
        edge = (first < start) | (end > stop) | (end > q_first + 1) | (q_last - first >= window)
        edge |= (q_last - first >= local) & (end > sink)
        if SPAN == 1 or HAS_VALID:
            edge = True
        if edge:
            k_pos = first + within
            shown = there
            if HAS_VALID:
                shown &= tl.load(valid + batch * valid_b + k_pos, mask=there, other=0) != 0
            q_pos = offset + token
            reach = tl.where(k_pos < sink, window, tl.minimum(window, local))
            until = tl.where(shown, k_pos + reach, 0)
            seen = (q_pos[:, None] >= k_pos[None, :]) & (q_pos[:, None] < until[None, :])
            scores = tl.where(seen, scores, -float("inf"))

        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_best[:, None])
        fade = tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        at = first - start + v_skip
        if DESCRIPTORS:
            values = v.load([batch.to(tl.int32), kv_head.to(tl.int32), at, 0]).reshape(BLOCK_N, V_TILE)
        else:
            values = _load(
                v, v_step, v_low, at, tokens, there, v_t, vg_t, 0, V_TILE, V_WIDTH, BITS, V_GROUP, V_PER_CHANNEL
            )
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None], input_precision="ieee")
        best = new_best

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    place = ((split * tl.num_programs(2) + batch) * queries + token) * heads + head
    tl.store(lse + place, tl.where(empty, -float("inf"), (best + tl.log2(total)) * 0.6931471805599453), mask=real)
    channels = tl.arange(0, V_TILE)[None, :]
    result = (acc / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + place[:, None] * V_WIDTH + channels, result, mask=real[:, None] & (channels < V_WIDTH))
