"""Launching the attention kernel.

The op is only the launch: every buffer is allocated here, where it can be counted.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from . import devices, tiles
from .masks import BlockList, Mask, cdiv
from .merge import Partial
from .packed import Packed
from .pieces import Piece
from .tiles import Tile

MAX_KEY_WIDTH, MAX_VALUE_WIDTH = 576, 512
_PROGRAMS = 256  # Keys are split until about this many programs run, which fills any current card.
_KEYS_PER_SPLIT = 1024


def power_of_two(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def split_width(width: int) -> tuple[int, int]:
    """Two powers of two (the second may be 0) that cover `width` with the least padding."""
    whole = power_of_two(width)
    back = power_of_two(max(1, width - whole // 2))
    return (whole // 2, back) if back < whole // 2 else (whole, 0)


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current card, which need not be the tensor's."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def parameters(
    inputs: list[Any], out: Tensor, lse: Tensor, scale: float, numbers: list[int]
) -> tuple[list[Any], dict[str, int]]:
    """The kernel's parameters and launch options."""
    *sizes, descriptors, rows, keys, warps, stages = numbers
    if descriptors:
        from triton.tools.tensor_descriptor import TensorDescriptor

        inputs = [
            TensorDescriptor.from_tensor(x, [1, 1, keys, x.shape[3]]) if i in (1, 4) else x
            for i, x in enumerate(inputs)
        ]
    return [*inputs, out, lse, scale, *sizes, descriptors, rows, keys], {"num_warps": warps, "num_stages": stages}


@torch.library.custom_op("minference_like::attention", mutates_args=("out", "lse"))
def launch(
    inputs: list[Tensor | None], out: Tensor, lse: Tensor, scale: float, numbers: list[int], grid: list[int]
) -> None:
    from .triton_attention import attention_kernel

    given, options = parameters(inputs, out, lse, scale, numbers)
    with on_device_of(out):
        attention_kernel[tuple(grid)](*given, **options)


launch.register_fake(lambda *arguments: None)


def _operand(x: Tensor | Packed) -> tuple[list[Tensor | None], list[int], int]:
    """Pointers, strides and skipped tokens of keys or values."""
    if isinstance(x, Packed):
        return [x.codes, x.step, x.low], [*x.codes.stride()[:3], *x.step.stride()[:3]], x.skip
    return [x, None, None], [*x.stride()[:3], 0, 0, 0], 0


def _packing(q: Tensor, piece: Piece, blocks: BlockList | None) -> tuple[int, int]:
    """Query heads and tokens that share one list."""
    heads, kv_heads = q.shape[1], piece.keys.shape[1]
    if blocks is None:
        return heads // kv_heads, q.shape[2]
    return heads // max(kv_heads, blocks.starts.shape[1]), blocks.rows


def _describable(x: Tensor | Packed) -> bool:
    if isinstance(x, Packed) or x.shape[3] != power_of_two(x.shape[3]):
        return False
    return all(n * x.element_size() % 16 == 0 for n in (x.storage_offset(), *x.stride()[:3]))


def tiles_for(q: Tensor, piece: Piece, mask: Mask, blocks: BlockList | None, arch: str | None = None) -> list[Tile]:
    pack, rows = _packing(q, piece, blocks)
    width = max(sum(split_width(q.shape[3])), power_of_two(piece.values.shape[3]))
    span, packed = 0 if blocks is None else blocks.span, isinstance(piece.keys, Packed)
    found = tiles.candidates(
        arch or devices.architecture(q.device),
        width,
        q.element_size(),
        pack * rows,
        span,
        packed,
        mask.valid is not None,
    )
    return [tile for tile in found if not tile.descriptors or all(map(_describable, (piece.keys, piece.values)))]


def arguments(
    q: Tensor, piece: Piece, scale: float, mask: Mask, blocks: BlockList | None, tile: Tile
) -> tuple[list[Tensor | None], Tensor, Tensor, float, list[int], list[int]]:
    """What `launch` takes, in the order of the kernel's parameters."""
    (batch, heads, queries, width), keys, values = q.shape, piece.keys, piece.values
    pack, rows = _packing(q, piece, blocks)
    lead = 0 if blocks is None else mask.offset % rows
    per_block = cdiv(rows * pack, tile.rows)
    grid = [cdiv(lead + queries, rows) * per_block, heads // pack, batch]
    splits = max(1, min(_PROGRAMS // math.prod(grid), piece.tokens // _KEYS_PER_SPLIT))
    grid[0] *= splits
    out = q.new_empty(splits, batch, queries, heads, values.shape[3])
    lse = q.new_empty(splits, batch, queries, heads, dtype=torch.float32)

    lists: list[Tensor | None] = [None, None]
    list_strides = [0] * 5
    if blocks is not None:
        bounds = blocks.bounds(mask, queries, piece.start, piece.stop)
        starts, bounds = (x.expand(batch, heads // pack, -1, -1) for x in (blocks.starts, bounds))
        lists, list_strides = [starts, bounds], [*starts.stride()[:3], *bounds.stride()[:2]]
    valid = None if mask.valid is None else mask.valid.view(torch.uint8)
    (k, k_strides, k_skip), (v, v_strides, v_skip) = _operand(keys), _operand(values)
    formats = [0, 1, 1, 0]
    if isinstance(keys, Packed) and isinstance(values, Packed):
        formats = [keys.bits, keys.group, values.group, int(values.per_channel)]
    numbers = [
        *(queries, mask.offset, piece.start, piece.stop, k_skip, v_skip, mask.window, mask.sink, mask.local),
        *(rows, lead, per_block, splits, heads, *q.stride()[:3], *k_strides, *v_strides, *list_strides),
        *(0 if valid is None else valid.stride(0), pack, heads // keys.shape[1]),
        *(0 if blocks is None else blocks.span, int(valid is not None), width, *split_width(width)),
        *(values.shape[3], power_of_two(values.shape[3]), *formats, int(tile.descriptors), *tile[:4]),
    ]
    return [q, *k, *v, valid, *lists], out, lse, scale * math.log2(math.e), numbers, grid


def attend(q: Tensor, piece: Piece, scale: float, mask: Mask, blocks: BlockList | None, tile: Tile) -> Partial:
    call = arguments(q, piece, scale, mask, blocks, tile)
    launch(*call)
    out, lse = call[1:3]
    if len(out) == 1:
        return out[0].transpose(1, 2), lse[0].transpose(1, 2)
    shares = lse.softmax(0).nan_to_num_(0.0)[..., None]
    return (out * shares).sum(0).transpose(1, 2), lse.logsumexp(0).transpose(1, 2)
