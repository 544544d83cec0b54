"""Keys and values that lie in the pages of a serving engine's cache, and are found through a block table."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .masks import cdiv
from .pieces import Piece, plain


@dataclass(frozen=True)
class PagedPiece(Piece):
    """`keys` and `values` are the whole pool, [pages, KV heads, page size, width], with any strides but the last.

    Position p of row r is in page `table[r, p // page size]`. A page holds whole blocks, so that no tile of a kernel
    lies in two. What a page holds past `stop` may be anything, even NaN. Lists must be of aligned blocks.
    """

    table: Tensor = field(kw_only=True)  # int32 [batch, entries]
    length: int = field(kw_only=True)

    @classmethod
    def scattered(cls, k: Tensor, v: Tensor, page: int) -> "PagedPiece":
        """A copy in shuffled pages with NaN in the unused places, for checks."""
        batch, count = len(k), cdiv(k.shape[2], page)
        pages = F.pad(torch.cat([k, v], 3), (0, 0, 0, -k.shape[2] % page), value=torch.nan)
        pages = pages.unflatten(2, (count, page)).transpose(1, 2).flatten(0, 1)
        order = torch.randperm(batch * count, generator=torch.Generator().manual_seed(0), device="cpu").to(k.device)
        pool = pages.new_full((batch * count + 1, *pages.shape[1:]), torch.nan).index_copy_(0, order + 1, pages)
        keys, values = pool.split([k.shape[3], v.shape[3]], 3)
        return cls(keys, values, table=(order + 1).int().view(batch, count), length=k.shape[2])

    @property
    def tokens(self) -> int:
        return self.length

    @property
    def page(self) -> int:
        return self.keys.shape[2]

    @property
    def is_plain(self) -> bool:
        return False

    def cut(self, start: int, stop: int) -> "PagedPiece":
        start = max(start, self.start)
        return replace(self, start=start, length=min(stop, self.stop) - start)

    def map(self, change: Callable[[Tensor], Tensor]) -> "PagedPiece":
        pool = super().map(change)
        return replace(self, keys=pool.keys, stored_values=pool.stored_values, table=change(self.table))

    def unpacked(self) -> Piece:
        pages, skip = self.table[:, self.start // self.page : cdiv(self.stop, self.page)], self.start % self.page

        def gathered(pool: Tensor) -> Tensor:
            found = pool.transpose(0, 1)[:, pages.flatten()]  # index_select would first copy the whole pool.
            return found.unflatten(1, pages.shape).flatten(2, 3).transpose(0, 1)[:, :, skip : skip + self.length]

        return self.each(lambda x: gathered(plain(x)))
