"""Quest (Tang et al., "Query-Aware Sparsity for Efficient Long-Context LLM Inference")."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels.masks import Mask, cdiv
from ..kernels.merge import with_sinks
from ..kernels.pieces import Piece, Source, plain
from ..patterns import Context
from ..patterns.means import in_blocks
from ..patterns.profiles import grouped_scores
from ..utils.settings import check_int
from .base import Geometry, Policy


def fetch(source: Source, positions: Tensor, like: Tensor) -> Piece:
    """Each query head's `positions`, as a batch of heads. Only those tokens leave the host."""
    heads, count = positions.shape
    out = [like.new_zeros(heads, 1, count, x.shape[3]) for x in source.pieces[0].tensors()]
    for piece in source.pieces:
        head, slot = ((positions >= piece.start) & (positions < piece.stop)).nonzero(as_tuple=True)
        kv_head, token = head * source.kv_heads // heads, positions[head, slot] - piece.start
        for target, x in zip(out, piece.tensors(), strict=True):
            target[head, 0, slot] = x[0, kv_head.to(x.device), token.to(x.device)].to(like.device)
    tensors = iter(out)
    return replace(source.pieces[0].map(lambda _: next(tensors)), start=0, on_host=False)


@dataclass(frozen=True)
class Quest(Policy):
    """Nothing is dropped. In decoding, each query head reads the pages whose keys could score highest."""

    chunk_size: int = 16  # Tokens in a page.
    token_budget: int = 1024

    skims: ClassVar[bool] = True
    takes_sinks: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("chunk_size", self.chunk_size, 1)
        check_int("token_budget", self.token_budget, 1)

    def index_bytes(self, geometry: Geometry, tokens: int) -> int:
        return cdiv(tokens, self.chunk_size) * geometry.kv_heads * 2 * geometry.key_width * geometry.itemsize

    def _page_bounds(self, context: Context) -> Tensor:
        """[1, KV heads, pages, each channel's maximum and then minus its minimum], worked out where the keys live."""
        size, device = self.chunk_size, context.q.device
        bounds, done = context.memo.get("bounds", (None, 0))
        if done > context.keys:  # A chunk is being retried.
            bounds, done = None, 0
        for piece in context.source.cut(done, context.keys).pieces if done < context.keys else ():
            k = plain(piece.keys)
            high, low = (
                in_blocks(k, size, piece.start, -torch.inf).amax(3),
                in_blocks(k, size, piece.start, torch.inf).amin(3),
            )
            new = torch.cat([high, -low], -1).to(device)
            if piece.start % size:  # The piece begins inside the last known page.
                new[:, :, 0], bounds = new[:, :, 0].maximum(bounds[:, :, -1]), bounds[:, :, :-1]
            bounds = new if bounds is None else torch.cat([bounds, new], 2)
        context.memo["bounds"] = bounds, context.keys
        return bounds  # type: ignore[no-any-return]

    def decode(self, context: Context) -> Tensor:
        q, size, pages = context.q, self.chunk_size, max(3, self.token_budget // self.chunk_size)
        if context.source.link is not None:
            context.source.link.drain()
        signed = torch.cat([q.clamp(min=0), (-q).clamp(min=0)], -1)
        scores = grouped_scores(signed, self._page_bounds(context), 1.0)[0, :, 0]
        best = scores.topk(min(pages, scores.shape[-1])).indices
        positions = (best[..., None] * size + torch.arange(size, device=q.device)).flatten(1)
        valid = positions < context.keys
        if context.valid is not None:
            valid &= context.valid[0, positions.clamp(max=context.keys - 1)]
        picked, mask = fetch(context.source, positions, q), Mask(positions.shape[1], valid=valid)
        out, lse = context.engine.attend_piece(q.transpose(0, 1), picked, context.scale, mask)
        return with_sinks((out.transpose(0, 1), lse.transpose(0, 1)), context.sinks)
