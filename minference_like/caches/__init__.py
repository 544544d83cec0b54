"""The key-value cache: one layer class that holds tokens, and one file for each policy of storing them."""

from .base import Geometry, Policy
from .exact import Exact, Offload

CACHES: dict[str, type[Policy]] = {
    "auto": Exact,
    "offload": Offload,
}

__all__ = ["CACHES", "Geometry", "Policy"]
