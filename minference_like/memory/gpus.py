"""The published peak rates of some GPUs, and the shares of them that the cost model assumes are reached."""

from typing import NamedTuple

from ..errors import OptionError

# Assumptions, not measurements. They are what well-known kernels are reported to reach on an H100.
MATMUL_SHARE = 0.64  # Large matrix products in cuBLAS.
ATTENTION_SHARE = 0.40  # Attention and scoring in Triton.
MEMORY_SHARE, BUS_SHARE = 0.9, 0.8
LAUNCH_SECONDS = 5e-6


class Gpu(NamedTuple):
    name: str
    memory_gib: int
    tflops: float  # Dense 16-bit products on tensor cores, accumulated in fp32.
    fp8_tflops: float | None
    memory_gb_per_second: float
    bus_gb_per_second: float  # PCIe, in one direction.


GPUS = {
    "h100": Gpu("H100 SXM", 80, 989, 1979, 3350, 64),
    "h100-pcie": Gpu("H100 PCIe", 80, 756, 1513, 2000, 64),
    "h200": Gpu("H200 SXM", 140, 989, 1979, 4800, 64),
    "a100-80gb": Gpu("A100 SXM 80GB", 80, 312, None, 2039, 32),
    "a100-40gb": Gpu("A100 40GB", 40, 312, None, 1555, 32),
    "l40s": Gpu("L40S", 45, 362, 733, 864, 32),
    "4090": Gpu("RTX 4090", 24, 165, 330, 1008, 32),
}


def gpu_named(name: str) -> Gpu:
    if not isinstance(name, str) or name.lower() not in GPUS:
        raise OptionError(
            f"There are no rates for gpu={name!r}. Choose from {', '.join(GPUS)}, or pass a Gpu of your own."
        )
    return GPUS[name.lower()]


def key_of(device_name: str) -> str | None:
    """The entry for a name as the driver gives it, such as "NVIDIA H100 80GB HBM3"."""
    words = device_name.lower().replace("-", " ").split()
    if "nvl" in words or "laptop" in words:  # These variants have rates of their own.
        return None
    matching = [key for key in GPUS if all(part in words for part in key.split("-"))]
    return max(matching, key=len, default=None)
