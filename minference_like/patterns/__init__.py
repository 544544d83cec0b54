"""Which key blocks a query block reads. One file per pattern; none imports Transformers."""

from .a_shape import AShape
from .base import Context, Dense, Pattern, Selection
from .sparse import Sparse

PATTERNS: dict[str, type[Pattern]] = {
    "dense": Dense,
    "sparse": Sparse,
    "a_shape": AShape,
}

__all__ = ["PATTERNS", "Context", "Dense", "Pattern", "Selection"]
