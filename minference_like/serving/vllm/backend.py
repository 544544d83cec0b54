"""The back end as vLLM sees it. It wraps a dense one, and takes over the chunks of long prompts in full layers."""

import math
from typing import Any

import torch
from torch import Tensor

from . import check_version

check_version()  # Before the imports, which may fail in another version.

from vllm.config import get_current_vllm_config  # noqa: E402
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, MultipleOf  # noqa: E402

from ...errors import UnsupportedModelError, warn  # noqa: E402
from ...kernels.engine import Engine  # noqa: E402
from ...kernels.masks import BLOCK  # noqa: E402
from . import memory  # noqa: E402
from .batches import Builder, Split  # noqa: E402
from .dense import dense_backend  # noqa: E402
from .options import options_of  # noqa: E402
from .runners import watch_runner  # noqa: E402


class Impl(AttentionImpl):
    """One layer's attention."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None, *rest: Any, **extras: Any,
    ) -> None:  # fmt: skip
        if extras.get("dual_chunk_attention_config") is not None:
            raise UnsupportedModelError(
                "This model has Dual Chunk Attention, which minference_like's back end for vLLM lacks. Use "
                "minference-like serve, which has it."
            )
        if unknown := [name for name, x in {"ALiBi": alibi_slopes, **extras}.items() if x is not None]:
            raise UnsupportedModelError(
                f"This model's attention has {unknown[0]}, which minference_like's back end for vLLM lacks. Choose "
                "another back end."
            )
        self.config = get_current_vllm_config()
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.sliding_window = kv_cache_dtype, sliding_window
        theirs = num_heads, head_size, scale, num_kv_heads, None, sliding_window, kv_cache_dtype, logits_soft_cap
        self.dense, options = dense_backend().get_impl_cls()(*theirs, *rest), options_of(self.config)
        self.engine = Engine(options.backend).with_softcap(logits_soft_cap or None)
        self.selects = options.pattern is not None and sliding_window is None
        self._is_checked, self._is_sparse = False, options.pattern is not None
        watch_runner(self.config.use_v2_model_runner)

    def get_impl_variants(self) -> tuple[Any, ...]:
        return (self.dense,)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self.dense.process_weights_after_loading(act_dtype)
        if self._is_sparse and not memory.selecting_layers(self.config):
            warn("Every layer has a sliding window, and in vLLM such layers stay dense. Leave attn='sparse' out.")

    def _check_layout(self, cache: Tensor) -> None:
        shape, wanted = cache.shape, (self.num_kv_heads, 2 * self.head_size)
        if cache.dim() != 4 or shape[1::2] != wanted or shape[2] % BLOCK or cache.stride(3) != 1:
            raise UnsupportedModelError(
                f"vLLM's cache has the shape {tuple(shape)} and the strides {cache.stride()}. minference_like's back "
                f"end reads [pages, {wanted[0]}, a multiple of {BLOCK} tokens, {wanted[1]} adjacent channels]. Leave "
                "--block-size out, or choose another back end."
            )
        self._is_checked = True

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
        if not self._is_checked:
            self._check_layout(cache)
        self.dense.do_kv_cache_update(layer, key, value, cache, slots)

    def forward(
        self, layer: Any, query: Tensor, key: Any, value: Any, cache: Tensor, batch: Any, output: Tensor,
        output_scale: None = None, output_block_scale: None = None,
    ) -> Tensor:  # fmt: skip
        if self.selects and batch is None and query.is_cuda and not cache.numel():
            memory.claim(self.config, query, self.num_kv_heads, memory.free_for_cache(self.config, query.device))
        if not isinstance(batch, Split):
            return self.dense.forward(layer, query, key, value, cache, batch, output)
        if not self.selects:
            return self.dense.forward(layer, query, key, value, cache, batch.whole, output)
        if (tokens := batch.rest_tokens) is not None:  # Its keys and values are in the cache already.
            q = query[tokens]
            output[tokens] = self.dense.forward(layer, q, None, None, cache, batch.rest, torch.empty_like(q))
        for own, chunk, new_pages in batch.rows:
            q, (k, v) = query[None, own].transpose(1, 2), cache.chunk(2, 3)
            out = batch.prefill.attend(layer.layer_name, chunk, new_pages, q, k, v, self.scale, self.engine)
            output[own] = out[0].transpose(0, 1)
        return output


class Backend(AttentionBackend):
    """What it does not declare, such as an FP8 cache, sinks or latent attention, vLLM refuses by name."""

    forward_includes_kv_cache_update = False
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        sizes = dense_backend().get_supported_kernel_block_sizes(kv_cache_spec)
        multiples = [MultipleOf(math.lcm(x.base, BLOCK)) for x in sizes if isinstance(x, MultipleOf)]
        return multiples or [x for x in sizes if x % BLOCK == 0] or [BLOCK]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return bool(dense_backend().supports_dtype(dtype))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return bool(dense_backend().supports_head_size(head_size))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(dense_backend().supports_compute_capability(capability))

    @classmethod
    def supports_combination(cls, *needs: Any) -> str | None:
        return dense_backend().supports_combination(*needs)  # type: ignore[no-any-return]
