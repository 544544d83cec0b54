"""Joining attention over disjoint sets of keys by log-sum-exp."""

from collections.abc import Iterable

import torch
from torch import Tensor

Partial = tuple[Tensor, Tensor]  # Output [..., queries, width] and log-sum-exp [..., queries].


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that scores accumulate in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def nothing(q: Tensor, width: int) -> Partial:
    """The result over no keys."""
    return q.new_zeros(*q.shape[:-1], width), q.new_full(q.shape[:-1], -torch.inf, dtype=wide(q.dtype))


def merge(partials: Iterable[Partial]) -> Partial:
    """Fold `partials` one at a time, over the first. With more than one, the output is in the accumulating dtype."""
    rest = iter(partials)
    out, lse = next(rest)
    for other, other_lse in rest:
        share = torch.sigmoid(other_lse - lse).nan_to_num_(0.0)  # Not a number where neither saw a key.
        out = out.to(lse.dtype).mul_(1 - share[..., None]).addcmul_(other, share[..., None])
        lse = torch.logaddexp(lse, other_lse)
    return out, lse


def with_sinks(result: Partial, sinks: Tensor | None) -> Tensor:
    """The output once each head's sink has joined the softmax, as a key with that score and a value of zero."""
    out, lse = result
    return out if sinks is None else out * torch.sigmoid(lse - sinks[:, None])[..., None]
