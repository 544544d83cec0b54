"""Latent attention on the latent itself: the up-projection is folded into the query and the output.

Attention then has one KV head, whose keys are the latent and the rotary part and whose values are the latent.
Nothing is ever expanded, and every pattern and cache applies unchanged.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..caches.layer import CacheLayer
from .run import current
from .state import Patch


def keep_compressed(original: Callable[..., Any], patch: Patch, latent: Tensor, rotary: Tensor) -> Any:
    """Stands in for `expand_kv`."""
    return original(latent, rotary) if current(patch) is None else (latent, rotary)


def absorb_query(module: Any, layer: CacheLayer, q: Tensor) -> Tensor:
    if "up" not in layer.derived:  # Read off by a call, since a quantised or adapted layer has no usable `.weight`.
        identity = torch.eye(module.kv_lora_rank, dtype=module.kv_a_layernorm.weight.dtype, device=q.device)
        up = module.kv_b_proj(identity[None])[0].to(q.dtype).unflatten(1, (q.shape[1], -1))
        keys, values = up.split([module.qk_nope_head_dim, module.v_head_dim], -1)
        layer.derived["up"] = keys.permute(1, 2, 0).contiguous(), values.transpose(0, 1).contiguous()
    plain, rotary = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    return torch.cat([_per_head(plain, layer.derived["up"][0]), rotary], -1)


def project_output(layer: CacheLayer, out: Tensor) -> Tensor:
    return _per_head(out, layer.derived["up"][1])


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("bhti,hio->bhto", x, matrices)
