"""The attention function of a patched model: it writes a chunk to the cache and attends to what is there."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import UnsupportedCallError, UnsupportedModelError
from . import eviction, latent
from .rows import attend_rows
from .run import Step

NAME = "minference_like"
_HARMLESS = frozenset({"position_ids", "use_cache", "cache_position", "output_attentions", "output_router_logits"})


class ConfigView:
    """The model's config as its attention modules see it. The config itself, which models may share, never changes."""

    _attn_implementation = NAME

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)


def _check(module: nn.Module, step: Any, extra: dict[str, Any]) -> None:
    if not isinstance(step, Step):
        raise UnsupportedCallError(
            "A layer of a patched model was called on its own. Call the whole model, or unpatch it."
        )
    window, causal = extra.pop("sliding_window", None), extra.pop("is_causal", None)
    if window is not None and min(window, step.run.length) != min(step.layer.window, step.run.length):
        extra["sliding_window"] = window
    if causal is False or not getattr(module, "is_causal", True):
        extra["is_causal"] = False
    if not extra.get("dropout"):
        extra.pop("dropout", None)
    if unknown := [name for name in extra.keys() - _HARMLESS - step.run.keywords if extra[name] is not None]:
        raise UnsupportedModelError(
            f"{type(module).__name__} asks its attention for {', '.join(sorted(unknown))}, which the patch would not "
            "honour. Unpatch the model; for a sliding window, register its Family with the right window=."
        )


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, step: Step, scale: float) -> Tensor:
    run, layer = step.run, step.layer
    if layer.latent:
        q = latent.absorb_query(module, layer, q)
    if run.dual_chunk is not None:
        q, k = run.dual_chunk.prepare(step, q, k)
    layer.store.write(layer.as_piece(k, v, step.start), step.rows.start, run.batch, run.length)
    if layer.store.policy.evicts and not run.past:
        eviction.watch(step, q, scale)
    out = attend_rows(step, q, scale).to(q.dtype)
    return latent.project_output(layer, out) if layer.latent else out


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    _check(module, attention_mask, extra)
    attention_mask.attended = True
    scale, kind = query.shape[-1] ** -0.5 if scaling is None else scaling, query.device.type
    mixed = torch.is_autocast_enabled(kind)
    wanted = torch.get_autocast_dtype(kind) if mixed else query.dtype
    dtype = attention_mask.layer.store.dtype or wanted  # An earlier turn may have run in another precision.
    with torch.autocast(kind, enabled=False) if mixed else contextlib.nullcontext():  # Scores must stay in fp32.
        out = _attend(module, query.to(dtype), key.to(dtype), value.to(dtype), attention_mask, scale)
    return out.to(wanted).transpose(1, 2), None


AttentionInterface.register(NAME, attention)
