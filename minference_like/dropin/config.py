"""`MInferenceConfig`, and its translation into our options."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..caches import CACHES
from ..errors import OptionError, warn
from ..patches.api import make_options
from ..patches.state import Options
from ..patterns import PATTERNS
from ..settings import option_names

_OUR_OPTIONS = ("chunk_size", "max_memory", "dense_below", "backend", "progress", "cpu_embedding")
_BROKEN = "does not run in MInference itself"
_REFUSED = {  # Why, and the nearest alternative.
    "static": (_BROKEN, "minference"), "dilated1": (_BROKEN, "a_shape"), "dilated2": (_BROKEN, "a_shape"),
    "inf_llm": (_BROKEN, "sparse"), "vllm": ("needs vLLM", "dense"), "vllm_blend": ("needs vLLM", "dense"),
    **{f"vllm_{name}": ("needs vLLM", name) for name in ("minference", "a_shape", "tri_shape", "flexprefill")},
    "retr_attn": ("needs FAISS", "quest"), "leank": ("needs trained channel masks", "int4"),
}  # fmt: skip


class UnknownTypeError(OptionError, AssertionError):
    """Scripts for MInference expect an `AssertionError` here."""


def _check_type(argument: str, name: str, known: list[str]) -> None:
    if name not in known and name in _REFUSED:
        why, nearest = _REFUSED[name]
        raise UnknownTypeError(
            f"{argument}={name!r} {why}, so it is not offered. The nearest is {argument}={nearest!r}."
        )
    if name not in known:
        raise UnknownTypeError(f"{argument}={name!r} is unknown. Choose from {', '.join(known)}.")


class MInferenceConfig:
    """Takes MInference's arguments, and by keyword also those of `patch` from `chunk_size` on."""

    MINFERENCE_ATTENTION_TYPES = ["minference", "tri_mix_minference"]
    OTHER_ATTENTION_TYPES = ["hf", *(name for name in PATTERNS if not name.endswith("minference"))]
    KV_TYPES = ["dense", *(name for name in CACHES if name != "auto")]

    def __init__(
        self, attn_type: str = "minference", model_name: str | None = None, config_path: str | os.PathLike[str] | None = None,
        starting_layer: int = -1, kv_cache_cpu: bool = False, kv_cache_cpu_device: str = "cpu", kv_type: str = "dense",
        is_search: bool = False, attn_kwargs: Mapping[str, Any] | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        self.attn_type, self.kv_type = (
            "dense" if attn_type == "minference_with_dense" else attn_type,
            kv_type or "dense",
        )
        _check_type("attn_type", self.attn_type, self.get_available_attn_types())
        _check_type("kv_type", self.kv_type, self.get_available_kv_types())
        takes_file = self.attn_type in self.MINFERENCE_ATTENTION_TYPES
        self.model_name, self.config_path, self.starting_layer = (
            model_name,
            config_path if takes_file else "",
            starting_layer,
        )
        self.kv_cache_cpu, self.kv_cache_cpu_device, self.is_search = kv_cache_cpu, kv_cache_cpu_device, is_search
        self.attn_kwargs = {
            "is_search": is_search,
            "starting_layer": starting_layer,
            "config_path": self.config_path,
            **(attn_kwargs or {}),
        }
        self.patch_kwargs = {name: kwargs.pop(name) for name in _OUR_OPTIONS if name in kwargs}
        if unused := [*kwargs, *self._translate()[1], *(["config_path"] if config_path and not takes_file else [])]:
            warn(
                f"{', '.join(unused)}: not used with attn_type={self.attn_type!r} and kv_type={self.kv_type!r}. Remove it from the call."
            )

    def get(self, attr: str, default: Any = None) -> Any:
        return getattr(self, attr, default)

    @classmethod
    def get_available_attn_types(cls) -> list[str]:
        return cls.MINFERENCE_ATTENTION_TYPES + cls.OTHER_ATTENTION_TYPES

    @classmethod
    def get_available_kv_types(cls) -> list[str]:
        return list(cls.KV_TYPES)

    def options(self) -> Options | None:
        """What to patch with, as the attributes now stand; None for the stock model."""
        return None if self.attn_type == "hf" else self._translate()[0]

    def _translate(self) -> tuple[Options, list[str]]:
        """Our options, and the keys of `attn_kwargs` that went unused. It is one flat dict for pattern and cache."""
        if str(self.kv_cache_cpu_device) != "cpu":
            raise OptionError(
                "The cache can be offloaded only to the host. Use kv_cache_cpu_device='cpu', or a device_map."
            )
        if self.attn_type == "hf" and (self.kv_type != "dense" or self.kv_cache_cpu or self.patch_kwargs):
            raise OptionError(
                "attn_type='hf' leaves the model stock, so it takes no cache or patch options. Use attn_type='dense'."
            )
        flat = dict(self.attn_kwargs)
        if flat.pop("is_search"):
            path = flat.pop("config_path")
            if (
                self.attn_type != "minference"
                or not path
                or os.path.exists(path)
                or not os.path.isdir(os.path.dirname(path) or ".")
            ):
                raise OptionError(
                    "is_search=True needs attn_type='minference', and as config_path a new file in an existing folder."
                )
        flat = {
            name: x
            for name, x in flat.items()
            if (name, x) not in (("starting_layer", -1), ("config_path", ""), ("config_path", None))
        }
        attn, kv = (
            "dense" if self.attn_type == "hf" else self.attn_type,
            "auto" if self.kv_type == "dense" else self.kv_type,
        )
        if "max_capacity_prompt" in flat and "budget" in option_names(CACHES[kv]):
            flat["budget"] = flat.pop("max_capacity_prompt")
        own, cached = (
            {name: flat[name] for name in option_names(kind) if name in flat} for kind in (PATTERNS[attn], CACHES[kv])
        )
        if "budget" in option_names(CACHES[kv]):
            cached = {"kernel_size": 5, "pooling": "avgpool", **cached}
        if self.kv_cache_cpu and kv != "offload":
            cached["offload"] = True
        ours = {**({"dense_below": flat["dense_below"]} if "dense_below" in flat else {}), **self.patch_kwargs}
        options = replace(make_options(attn, own, kv, cached, **ours), later_turns_dense=True)
        return options, [name for name in flat if name not in {*own, *cached, "dense_below"}]
