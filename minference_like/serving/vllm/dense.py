"""Dense attention, for decoding, short prompts and sliding windows: vLLM's own kernel, or ours on a CPU."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from ...errors import UnsupportedCallError
from ...kernels.engine import Engine
from ...kernels.masks import BLOCK, END, Mask
from ...kernels.paged import PagedPiece
from ...kernels.pieces import Source


def dense_backend() -> Any:
    """Each keeps a token's key and value side by side in a page. vLLM's kernel for CPUs has a layout of its own."""
    if current_platform.is_cuda():
        return AttentionBackendEnum.FLASH_ATTN.get_class()
    if current_platform.is_rocm():
        return AttentionBackendEnum.TRITON_ATTN.get_class()
    if current_platform.is_cpu():
        return CpuBackend
    raise UnsupportedCallError(
        f"minference_like's back end runs on CUDA, ROCm and CPUs, not {current_platform.device_name}. Choose another."
    )


class CpuBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class CpuImpl(AttentionImpl):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None, *rest: Any,
    ) -> None:  # fmt: skip
        self.scale, self.window = scale, sliding_window or END
        self.engine = Engine().with_softcap(logits_soft_cap or None)

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
        real, page = (slots >= 0).nonzero()[:, 0], cache.shape[2]
        cache[slots[real] // page, :, slots[real] % page] = torch.cat([key[real], value[real]], 2)

    def forward(
        self, layer: Any, query: Tensor, key: Any, value: Any, cache: Tensor, batch: Any, output: Tensor
    ) -> Tensor:
        if batch is None:
            return output.zero_()
        starts, (keys, values) = batch.query_start_loc_cpu.tolist(), cache.chunk(2, 3)
        for row, (first, last, length) in enumerate(zip(starts, starts[1:], batch.seq_lens.tolist(), strict=False)):
            if last > first:
                piece = PagedPiece(keys, values, table=batch.block_table_tensor[row : row + 1], length=length)
                q, mask = query[None, first:last].transpose(1, 2), Mask(length - last + first, self.window)
                source = Source([piece.cut(mask.offset - self.window + 1, length)])
                output[first:last] = self.engine.attend(q, source, self.scale, mask)[0][0].transpose(0, 1)
        return output


class CpuBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: CpuImpl)
    get_builder_cls = staticmethod(lambda: CpuBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [MultipleOf(BLOCK)])
