"""Picking the fastest of an architecture's few tiles, once for each kind of problem."""

import functools

import torch
from torch import Tensor

from ..errors import warn
from . import devices, triton_backend
from .masks import BlockList, Mask
from .pieces import Piece
from .selfcheck import Problem, failure
from .tiles import Tile

_WORTH_TUNING = 2**26  # Queries times keys.
_fastest: dict[tuple[Problem, tuple[Tile, ...]], Tile] = {}


def tile_for(q: Tensor, piece: Piece, scale: float, mask: Mask, blocks: BlockList | None) -> Tile:
    """The default tile, or for a large problem on a card the fastest one that passes the self-check."""
    tiles = tuple(triton_backend.tiles_for(q, piece, mask, blocks))
    if len(tiles) == 1 or q.shape[2] * piece.tokens < _WORTH_TUNING or not devices.is_real_card(q.device):
        return tiles[0]
    problem = Problem.of(q, piece, mask, blocks)
    if (problem, tiles) not in _fastest:
        times = {}
        for tile in tiles:
            attend = functools.partial(triton_backend.attend, tile=tile)
            with torch.autocast(q.device.type, enabled=False):
                reason = None if tile == tiles[0] else failure(attend, problem)  # The engine has checked the default.
            if reason is None:
                times[tile] = devices.seconds(functools.partial(attend, q, piece, scale, mask, blocks), q.device)
            else:
                warn(f"{tile} failed its self-check on {q.device} and is left out of tuning: {reason}.")
        _fastest[problem, tiles] = min(times, key=times.__getitem__)
    return _fastest[problem, tiles]
