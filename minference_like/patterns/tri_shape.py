"""Tri-shape (Li et al., "SCBench: A KV Cache-Centric Analysis of Long-Context Methods")."""

from dataclasses import dataclass

from ..utils.settings import check_int
from .a_shape import AShape


@dataclass(frozen=True)
class TriShape(AShape):
    """`a_shape`, except that the prompt's last `n_last` queries see everything."""

    n_last: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("n_last", self.n_last, 0)

    def dense_tail(self) -> int:
        return self.n_last
