"""`plan`: whether a prompt fits, from a config alone."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..caches import Policy
from ..errors import OptionError
from ..kernels import devices
from ..loading import load_config, meta_model
from ..patches.api import make_options
from ..patches.inspection import inspect_model
from ..patches.sizes import shape_of
from ..patches.spec import ModelSpec
from ..patterns import Dense
from ..utils.presets import SHAPES, preset_config
from ..utils.settings import check_choice, check_int
from ..utils.tables import Table, Tabular
from ..utils.units import parse_tokens, show_bytes
from . import advice, usage
from .fit import DECODE_AHEAD, UNLIMITED, Device, Job, cache_bytes, fit_all, longest
from .limits import Limits, MaxMemory

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_WEIGHT_BITS = {"int4": 4.25, "int8": 8.25}  # With their scales.


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    tokens: int
    fits: bool
    max_tokens: int  # The longest prompt that fits, to within 0.1%.
    device_bytes: int  # The peak on the fullest device, over prefill and decoding.
    host_bytes: int
    kv_bytes: int  # The whole cache, wherever it lives.
    weight_bytes: int
    working_bytes: int  # Beside weights and cache, on the fullest device, in the prefill.
    bytes_per_token: int  # Read from host memory for each new token.
    stock_bytes: int  # What the stock model would need on one GPU, keeping only the last logits.
    chunk_size: int
    per_device: dict[str, tuple[int, int]]  # Peak and limit.
    host_limit: int
    advice: str
    hidden_on_host: bool = False  # During the prefill. They count towards `host_bytes`.

    def table(self) -> Table:
        def of(used: int, limit: int) -> str:
            return show_bytes(used) + ("" if limit > UNLIMITED // 2 else f" of {show_bytes(limit)}")

        rows = [
            ("prompt", f"{self.tokens:,} tokens, in chunks of {self.chunk_size:,}"),
            ("weights", show_bytes(self.weight_bytes)),
            ("cache", show_bytes(self.kv_bytes)),
            ("working memory", show_bytes(self.working_bytes)),
            *((f"peak on {name}", of(*sizes)) for name, sizes in self.per_device.items()),
            ("kept on the host", of(self.host_bytes, self.host_limit)),
            ("stock would need", show_bytes(self.stock_bytes)),
            ("fits", "yes" if self.fits else "no"),
            ("longest prompt", f"{self.max_tokens:,} tokens"),
        ]
        return Table(rows + [("note", self.advice)] * bool(self.advice))


def config_of(config_or_name: Any) -> Any:
    """The config of a model, a folder, a Hub id or a built-in shape."""
    config = getattr(config_or_name, "config", config_or_name)
    if not isinstance(config, str | os.PathLike):
        return config
    return preset_config(str(config)) if config in SHAPES and not os.path.exists(config) else load_config(config)


def _weights(config: Any, spec: ModelSpec, itemsize: int, weights: str | None) -> tuple[int, list[int], int, bool]:
    """Bytes of the embedding, of each layer and of the rest, and whether the head shares the embedding."""
    given = getattr(config, "quantization_config", None)
    bits = _WEIGHT_BITS.get(weights or "", 8 * itemsize)
    if given and weights is None:
        given = given if isinstance(given, dict) else given.to_dict()
        named = (
            4
            if given.get("load_in_4bit")
            else 8
            if given.get("load_in_8bit") or given.get("quant_method") == "fp8"
            else None
        )
        if not (stated := given.get("bits") or named):
            raise OptionError(
                "The config's quantization_config does not state its bits. Pass weights='int4' or 'int8'."
            )
        bits = stated + 0.25

    def count(module: nn.Module) -> int:
        return sum(x.numel() for x in module.parameters())

    table, layers, head = spec.embedding, spec.modules, spec.top.get_output_embeddings()
    rest = count(spec.top) - count(table) - sum(map(count, layers))
    return (
        count(table) * itemsize,
        [int(count(layer) * bits / 8) for layer in layers],
        rest * itemsize,
        head is not None and head.weight is table.weight,
    )


def _limits(limits: Limits) -> tuple[dict[str, int], int]:
    """Of the devices that compute, and of the host. For a GPU that the caller describes, its host is unknown too."""
    if limits.cards or limits.every:
        cards = limits.cards or {0: limits.every or 0}
        return {f"card {index}": size for index, size in sorted(cards.items())}, limits.host or UNLIMITED
    device, host = devices.default_device(), limits.host or usage.free_host_bytes()
    return {"cpu": host} if device.type == "cpu" else {"card 0": usage.free_bytes(device) or UNLIMITED}, host


def _spread(limits: dict[str, int], first: int, layers: list[int], last: int, tensor_parallel: bool) -> list[Device]:
    """Every GPU takes a share of each layer, or else whole layers in proportion to its memory."""
    sizes = list(limits.values())
    if tensor_parallel:
        return [
            Device(min(sizes), first + (sum(layers) + last) // len(sizes), tuple(range(len(layers))), False, False)
        ] * len(sizes)
    cuts = [round(len(layers) * sum(sizes[:index]) / sum(sizes)) for index in range(len(sizes) + 1)]
    return [
        Device(
            size,
            sum(layers[a:b]) + first * (i == 0) + last * (i == len(sizes) - 1),
            tuple(range(a, b)),
            "cpu" in limits,
            len(sizes) == 1,
        )
        for i, (size, a, b) in enumerate(zip(sizes, cuts, cuts[1:], strict=False))
    ]


def plan(
    config_or_name: Any,
    tokens: int | str,
    max_memory: MaxMemory = None,
    chunk_size: int | None = None,
    *,
    attn: str = "dense",
    attn_kwargs: Mapping[str, Any] | None = None,
    kv: str = "auto",
    kv_kwargs: Mapping[str, Any] | None = None,
    cpu_embedding: bool = False,
    batch_size: int = 1,
    num_beams: int = 1,
    max_new_tokens: int = 256,
    dtype: torch.dtype | str | None = None,
    weights: str | None = None,
    tensor_parallel: bool = False,
    **unknown: Any,
) -> Plan:
    """Plan a prompt of `tokens` per row, and the decoding after it. Needs no weights and no GPU.

    Args:
        config_or_name: A config, a model, a folder, a Hub id or one of the built-in shapes.
        tokens: The prompt's length, such as 131072 or "1M".
        max_memory: As for `patch`. Several GPUs take whole layers each.
        batch_size: Rows in the call. `num_beams` multiplies them.
        max_new_tokens: How far the cache will grow after the prompt.
        dtype: By default the config's, else bfloat16.
        weights: "int4" or "int8" for quantised layers.
        tensor_parallel: Each GPU takes a share of every layer.

    The other options are those of `patch`.

    Example:
        >>> plan = ml.plan("llama-3-8b-1m", "1M", {0: "76GiB", "cpu": "100GiB"})
        >>> print(plan, plan.fits, plan.max_tokens)
    """
    options = make_options(
        attn, attn_kwargs, kv, kv_kwargs, chunk_size, max_memory, cpu_embedding=cpu_embedding, **unknown
    )
    count = parse_tokens(tokens)
    check_int("batch_size", batch_size, 1)
    check_int("num_beams", num_beams, 1)
    check_int("max_new_tokens", max_new_tokens, 0)
    check_choice("weights", weights, (None, *_WEIGHT_BITS))
    config = config_of(config_or_name)
    spec = inspect_model(meta_model(config))
    name = str(dtype or config.dtype or "bfloat16").removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    limits, host = _limits(options.limits)
    shape = shape_of(spec, _DTYPES[name].itemsize, len(limits) if tensor_parallel else 1)
    table, layers, rest, tied = _weights(config, spec, shape.itemsize, weights)
    if cpu_embedding and tied:
        raise OptionError("cpu_embedding=True saves nothing here: the head shares the embedding table. Leave it out.")
    moved = table if cpu_embedding and "cpu" not in limits else 0
    cards, policy = _spread(limits, table - moved, layers, rest, tensor_parallel), options.policy

    job = Job(
        count,
        batch_size * num_beams,
        0,
        max_new_tokens,
        hidden_copies=1 + (spec.entry is spec.decoder and len(spec.path) > 2),  # A wrapper keeps its embeddings.
        selects=not isinstance(options.pattern, Dense),
        chunk_size=chunk_size,
        copies_keys=options.pattern.copies_keys(count),
    )
    ahead = max_new_tokens - 1 if max_new_tokens > 1 else DECODE_AHEAD
    step = replace(job, tokens=1, past=count, future=ahead, selects=False)
    prefill, decode = (fit_all(shape, policy, phase, cards, host - moved) for phase in (job, step))
    fits = all(p.fits for p in prefill)
    peaks = [
        max(a.device_bytes, b.device_bytes * (b.fits and max_new_tokens > 0))
        for a, b in zip(prefill, decode, strict=True)
    ]
    per_token, note = sum(p.host_cache_bytes for p in decode), ""
    if not fits:
        note = advice.about_not_fitting(shape, policy, job, cards, host - moved, prefill)
    elif per_token and not policy.offload:
        note = advice.about_spilling(shape, job, cards, host - moved, decode)
    copies = len(cards) if tensor_parallel else 1
    cache = copies * cache_bytes(shape, policy, job)
    whole = shape_of(spec, shape.itemsize)
    exact = cache_bytes(whole, Policy(), job)
    stock = table + sum(layers) + rest + exact + whole.stock_work_bytes(job.batch * count)
    return Plan(
        count,
        fits,
        longest(shape, policy, job, cards, host - moved),
        max(peaks),
        moved + sum(p.host_bytes for p in prefill),
        cache,
        table + sum(layers) + rest,
        max(p.working_bytes for p in prefill),
        per_token,
        stock,
        prefill[0].chunk_size,
        {name: (peak, limits[name]) for name, peak in zip(limits, peaks, strict=True)},
        host,
        note,
        prefill[0].hidden_on_host,
    )
