"""MInference's offline search for a pattern file, with no attention matrix.

The share of a query's attention that a mask retains is exp(its log-sum-exp under the mask - that under no mask), so
the kernels give it directly. Each candidate is scored as it would run: chunk by chunk, with widened slashes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .a_shape import AShape
from .apply import Tally, attend
from .base import Context, Dense, Pattern
from .block_sparse import BlockSparse
from .minference import DEFAULT
from .profiles import last_queries
from .vertical_slash import VerticalSlash

_FIRST_ROW = 2500  # Earlier rows are short enough for any mask to cover. A shorter prompt is scored on its second half.
_LINES = ((30, 800), (100, 750), (500, 700), (3500, 100))
_WRITTEN_AS = ((100, 800), *_LINES, DEFAULT[1:])  # Whichever kind wins is written as vertical-slash.


@dataclass(frozen=True)
class Search(Pattern):
    """Attention stays dense.

    Meanwhile `retained` collects, by layer and chunk, [candidates, heads] sums and their rows.
    """

    retained: dict[int, dict[int, tuple[Tensor, int]]] = field(default_factory=dict, init=False, repr=False)

    def select(self, context: Context) -> None:
        if context.offset == 0 and context.layer <= min(self.retained, default=0):
            self.retained.clear()
        rows = context.offset + context.q.shape[2] - min(_FIRST_ROW, context.prompt_end // 2)
        if rows > 0:
            scored = last_queries(context, rows)
            blocks = BlockSparse(max(1, context.prompt_end // 32 // 8), 32)
            patterns = (Dense(), AShape(100, 800), *(VerticalSlash(*budgets) for budgets in _LINES), blocks)
            whole, *parts = (attend(pattern, scored, Tally())[1] for pattern in patterns)
            sums = torch.stack([(part - whole).exp().nan_to_num().sum((0, 2)) for part in parts])
            self.retained.setdefault(context.layer, {})[context.offset] = sums, whole[:, 0].numel()

    def winners(self, count: int = 0) -> list[dict[str, list[Any]]]:
        """An entry for each of at least `count` layers. It is empty where the pattern did not run."""
        layers: list[dict[str, list[Any]]] = [{} for _ in range(max(count, max(self.retained, default=-1) + 1))]
        for index, chunks in self.retained.items():
            sums, rows = zip(*chunks.values(), strict=True)
            scores, best = (torch.stack(sums).sum(0) / sum(rows)).max(0)
            entries = zip(best.tolist(), scores.tolist(), strict=True)
            layers[index] = {
                str(head): [DEFAULT[0], *_WRITTEN_AS[won], score] for head, (won, score) in enumerate(entries)
            }
        return layers
