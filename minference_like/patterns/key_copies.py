"""A layer's keys in the forms that probes are scored against."""

from collections.abc import Iterator

from torch import Tensor

from ..kernels.fp8 import Fp8Keys
from ..kernels.masks import BLOCK
from ..kernels.pieces import TILE
from .base import Context


def key_tiles(context: Context, start: int = 0) -> Iterator[tuple[int, Tensor]]:
    """(position, plain keys on the computing device) from `start` on, cut at multiples of the block size.

    Keys that are one such tensor already come whole. Values stay where they are.
    """
    source = context.source.cut(start, context.keys).without_values()
    whole = len(source.pieces) == 1 and source.pieces[0].is_plain
    for at, keys, _ in source.tiles(context.keys if whole else 2 * TILE):
        yield at, keys


def fp8_keys(context: Context) -> Fp8Keys:
    """The copy grows with the layer's keys. It is made anew, around a new centre, each time they have doubled."""
    copy, done = context.memo.pop("fp8", (None, 0))
    if copy is not None and copy.codes.shape[2] < context.keys:
        copy, done = None, 0
    grows = context.offset < context.keys  # An earlier region of Dual Chunk Attention does not.
    room = max(context.keys, grows * min(2 * context.keys, context.prompt_end))
    # The last block is written again, since it may have been short.
    for start, keys in key_tiles(context, min(done, context.keys - 1) // BLOCK * BLOCK):
        if context.valid is not None:  # Padding must not move the centre or the scales.
            keys = keys * context.valid[:, None, start : start + keys.shape[2], None]
        copy = copy or Fp8Keys.empty(keys, room)
        copy.writing(keys, start).run()
    context.memo["fp8"] = copy, context.keys
    return copy
