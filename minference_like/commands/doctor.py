"""Show versions and devices, and which back end would run and why."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

from .. import __version__
from ..utils.tables import Table
from ..utils.units import show_bytes
from ..utils.versions import check_versions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--measure", action="store_true", help="also time the device, and keep its rates for plan")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: Any) -> Iterator[tuple[str, str]]:
    import torch

    from ..kernels import devices, engine, gather, library, votes
    from ..kernels.selfcheck import Problem
    from ..memory import usage

    dtype = devices.best_dtype(device)  # The one that `load` chooses.
    name = f"{torch.cuda.get_device_name(device)} ({devices.architecture(device)}), " if device.type == "cuda" else ""
    yield f"device {device}", f"{name}{show_bytes(usage.free_bytes(device) or 0)} free"
    reason = engine.why_not_triton(device, dtype) if device.type == "cuda" else "Triton is for CUDA and ROCm GPUs"
    yield (
        "  back end",
        f"torch, because {reason}" if reason else "triton, because it is installed and supports this GPU",
    )
    own = ["torch"] if reason else ["triton", "torch"]
    dense = library.candidates(torch.empty(1, 1, 1024, 128, dtype=dtype, device=device), 128) + own
    for label, names, span in (("  dense", dense, 0), ("  sparse", own, 64)):
        verdicts = ((name, engine.failure(name, Problem(device, dtype, 4, 128, 128, span=span))) for name in names)
        yield (
            label,
            ", then ".join(f"{name} ({f'FAILS: {why}' if why else 'self-check passed'})" for name, why in verdicts),
        )
    if not reason:
        packed = engine.failure("triton-packed", Problem(device, dtype, 4, 128, 128, decoding=True, bits=4))
        why = votes.failure(device, dtype, 4, 128, None) or gather.failure(device, dtype, 128, 0, False)
        for label, found in (("  quantised decoding", packed), ("  sparse decoding", why)):
            yield label, f"triton ({f'FAILS: {found}' if found else 'self-check passed'})"


def _measure(device: Any) -> None:
    from ..harness.benchmarks.rates import measure
    from ..memory import rates

    gpu = measure(device)
    rows = [
        ("matrix products", f"{gpu.tflops:.3g} TFLOPS"),
        ("dense attention", f"{gpu.tflops * gpu.attention_share:.3g} TFLOPS"),
        ("sparse attention", f"{gpu.tflops * gpu.sparse_share:.3g} TFLOPS"),
        ("memory", f"{gpu.memory_gb_per_second:,.0f} GB/s"),
        *[("from the host", f"{gpu.bus_gb_per_second:.0f} GB/s")] * (not gpu.one_pool),
        ("one op of a decoding step", f"{1e6 * gpu.launch_seconds:.1f} microseconds"),
    ]
    print(f"\n{Table(rows, ('measured on', f'{gpu.name}, in {gpu.dtype}'))}", flush=True)
    print(f"\nplan will model this machine's times from these. They are in {rates.save(gpu)}.")


def run(arguments: argparse.Namespace) -> None:
    rows = [("minference_like", __version__), ("python", platform.python_version())]
    rows += [(name, _version(name)) for name in ("torch", "transformers", "accelerate", "triton", "flash-attn")]
    print(Table(rows), end="\n\n", flush=True)
    check_versions()
    import torch

    from ..kernels import devices

    kind = devices.default_device().type
    cards = [] if kind == "cpu" else [torch.device(kind, index) for index in range(torch.accelerator.device_count())]
    print(Table([row for device in [*cards, devices.HOST] for row in _describe(device)]))
    if arguments.measure:
        _measure(devices.default_device())
