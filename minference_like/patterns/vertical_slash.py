"""Vertical-slash attention (Jiang et al., "MInference 1.0"): a few columns and a few diagonals for each head."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import OptionError
from ..kernels.masks import END, BlockList, cdiv
from ..utils.settings import check_choice, check_int
from .base import BLOCK_SIZES, Context, Pattern, Selection
from .profiles import by_column_and_distance, last_queries, profile_products

_FORCED_COLUMNS, _FORCED_DISTANCES, _LOOKING = 30, 100, 64


def _slash_spans(distances: Tensor, corners: Tensor, reach: int, size: int) -> Tensor:
    """Where the spans of each query block begin, [batch, heads, blocks, entries]. `corners` are the blocks' first rows.

    From far to near, a slash that reaches past the span before it opens a new one, which never overlaps that span.
    So the next span's distance depends on this one's alone, and doubling that step lists all spans in a few gathers.
    """
    ordered = F.pad(distances.sort().values, (1, 0), value=-1)

    def nearest_below(limit: Tensor) -> Tensor:
        limit = limit.expand(*ordered.shape[:2], -1).contiguous()
        return ordered.gather(-1, (torch.searchsorted(ordered, limit) - 1).clamp_(min=0))

    # A span's distance lies in (-size, reach). It is stored plus `size`, which leaves 0 to mean that none follows.
    here = torch.arange(-size, reach, device=corners.device)
    below = nearest_below(here)
    step = torch.where(below >= 0, below.minimum(here - size) + size, 0)
    farthest = nearest_below(corners + size)
    spans = torch.where(farthest >= 0, farthest.minimum(corners) + size, 0)[..., None]
    entries = min(distances.shape[-1], cdiv(reach, size) + 1)
    while (known := spans.shape[-1]) < entries:
        spans = torch.cat([spans, step.gather(-1, spans.flatten(2)).view_as(spans)[..., : entries - known]], -1)
        step = step.gather(-1, step)
    return torch.where(spans > 0, corners[:, None] + size - spans, END).int()


def select_lines(context: Context, columns: Tensor, distances: Tensor, size: int) -> Selection:
    """`columns` and `distances` are [batch, heads, count], in any order. Repeats count once, and `END` is no entry."""
    corners = context.query_blocks(size)[0] // size * size
    spans = _slash_spans(distances.long(), corners, context.offset + context.q.shape[2], size)
    ordered = columns.sort().values.int()
    fresh = (ordered < END) & (ordered != F.pad(ordered, (1, 0), value=-1)[..., :-1])
    each = ordered[:, :, None].expand(-1, -1, len(corners), -1).contiguous()
    uncovered = torch.searchsorted(spans, each, right=True) == torch.searchsorted(spans, each - size, right=True)
    return Selection((BlockList(spans, size, size), BlockList.from_keep(uncovered & fresh[:, :, None], 1, size, each)))


@dataclass(frozen=True)
class GivenLines(Pattern):
    """Lines that the caller chose."""

    columns: Tensor
    distances: Tensor
    block_size: int = 64

    def select(self, context: Context) -> Selection:
        return select_lines(context, self.columns, self.distances, self.block_size)


def _best(profile: Tensor, forced: int, budgets: tuple[int, ...]) -> Tensor:
    count = min(max(budgets), profile.shape[-1])
    profile[..., :forced] = torch.arange(2e6, 2e6 - forced, -1, device=profile.device)[: profile.shape[-1]]
    best = profile.topk(count).indices
    for head, budget in enumerate(budgets if len(set(budgets)) > 1 else ()):
        best[:, head, budget:] = END
    return best


@dataclass(frozen=True)
class VerticalSlash(Pattern):
    """The columns and distances that a chunk's last 64 queries attend to most. The first 30 and 100 rank highest."""

    vertical: int | tuple[int, ...] = 1000  # One budget, or one for each head.
    slash: int | tuple[int, ...] = 6096
    block_size: int = 64  # Slashes are widened to this many keys.

    depends_on_chunks = True

    def _budgets(self, name: str) -> tuple[int, ...]:
        given = getattr(self, name)
        return given if isinstance(given, tuple) else (given,)

    def __post_init__(self) -> None:
        for name in ("vertical", "slash"):
            for budget in self._budgets(name):
                check_int(name, budget, 1)
        check_choice("block_size", self.block_size, BLOCK_SIZES)

    def select(self, context: Context) -> Selection | None:
        vertical, slash = self._budgets("vertical"), self._budgets("slash")
        if not {len(vertical), len(slash)} <= {1, context.q.shape[1]}:
            raise OptionError(f"Pass vertical and slash as one number, or one for each of {context.q.shape[1]} heads.")
        if min(slash) >= context.offset + context.q.shape[2] or min(vertical) >= context.keys:
            return None
        looking = last_queries(context, _LOOKING)
        columns, distances = by_column_and_distance(looking)
        lines = _best(columns, _FORCED_COLUMNS, vertical), _best(distances, _FORCED_DISTANCES, slash)
        return replace(select_lines(context, *lines, self.block_size), products=profile_products(looking))
