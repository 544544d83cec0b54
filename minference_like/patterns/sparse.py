from dataclasses import dataclass
from .base import Pattern
@dataclass(frozen=True)
class Sparse(Pattern):
    pass
