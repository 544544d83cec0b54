"""The key-value cache: one layer class that holds tokens, and one file for each policy of storing them."""

from .base import Geometry, Policy
from .exact import Exact, Offload
from .kivi import Kivi
from .pyramidkv import PyramidKV
from .quantised import Fp8, Int4, Int8
from .quest import Quest
from .snapkv import SnapKV
from .streamingllm import StreamingLLM

CACHES: dict[str, type[Policy]] = {
    "auto": Exact,
    "offload": Offload,
    "int8": Int8,
    "int4": Int4,
    "fp8": Fp8,
    "kivi": Kivi,
    "quest": Quest,
    "snapkv": SnapKV,
    "pyramidkv": PyramidKV,
    "streamingllm": StreamingLLM,
}

__all__ = ["CACHES", "Geometry", "Policy"]
