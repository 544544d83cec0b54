"""Compile the kernels for a card that is not there. Prints JSON; run by test_compile.py, without the interpreter."""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from minference_like.kernels import scores, triton_backend
from minference_like.kernels.selfcheck import Problem, sample
from minference_like.kernels.triton_attention import attention_kernel
from minference_like.kernels.triton_scores import mass_kernel

CPU, BF16 = torch.device("cpu"), torch.bfloat16
CASES = {
    "dense": Problem(CPU, BF16, 8, 128, 128),
    "dense-padded": Problem(CPU, torch.float16, 7, 128, 128, padded=True),
    "sparse": Problem(CPU, BF16, 8, 128, 128, span=64),
    "sparse-per-head": Problem(CPU, BF16, 8, 128, 128, span=64, list_per_head=True),
    "columns": Problem(CPU, BF16, 8, 128, 128, span=1),
    "decode": Problem(CPU, BF16, 8, 128, 128, decoding=True),
    "int4-decode": Problem(CPU, BF16, 8, 128, 128, decoding=True, bits=4),
    "int8-sparse": Problem(CPU, BF16, 8, 128, 128, span=64, bits=8),
    "wide-256": Problem(CPU, BF16, 4, 256, 256),
    "wide-latent": Problem(CPU, BF16, 20, 576, 512, span=64),
    "wide-latent-decode": Problem(CPU, BF16, 20, 576, 512, decoding=True),
    "wide-fp32": Problem(CPU, torch.float32, 4, 128, 128),
}


def specialise(kernel, target, arguments, **options):
    """What a launch with these arguments would compile."""
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, given = binder(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialisation, given)
    return ASTSource(kernel, signature, constants, attributes), parsed.__dict__


def attention_source(target, inputs, tile):
    parameters, options = triton_backend.parameters(*triton_backend.arguments(*inputs, tile)[:-1])
    return specialise(attention_kernel, target, parameters, **options)


def scores_source(target, width, queries, blocks):
    q, means = torch.empty(1, 8, queries, width, dtype=BF16), torch.empty(1, 2, blocks, 2 * width, dtype=BF16)
    parameters, options = scores.arguments(q, means, torch.empty(1), 0.1, blocks * 64 - queries)
    return specialise(mass_kernel, target, parameters, **options)


def resources(target, source, options):
    compiled = triton.compile(source, target, options)
    facts = {"shared": compiled.metadata.shared}
    if target.backend == "hip":
        return {**facts, "tensor_cores": "v_mfma" in compiled.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    count = {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}
    cores = bool(re.search(r"mma\.sync|wgmma\.mma_async", compiled.asm["ptx"]))
    return {**facts, "tensor_cores": cores, "registers": count["REG"], "spilled": count["STACK"] + count["LOCAL"]}


def main(arch):
    target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)
    sources, variants = {}, {}
    for name, problem in CASES.items():
        q, piece, _, mask, blocks = inputs = sample(problem)
        tiles = triton_backend.tiles_for(q, piece, mask, blocks, arch)
        sources.update({f"{name} {tuple(tile)}": attention_source(target, inputs, tile) for tile in tiles})
        lengths = [(150, 352), (128, 1024), (257, 4128)]
        variants[name] = len({attention_source(target, sample(problem, *n), tiles[0])[0].hash() for n in lengths})
    for name, width in (("scores", 128), ("wide-scores", 576)):
        lengths = [(150, 352), (128, 1024), (257, 4129)]
        found = [scores_source(target, width, *n) for n in lengths]
        sources[name], variants[name] = found[0], len({source.hash() for source, _ in found})
    with ThreadPoolExecutor(2) as pool:
        kernels = dict(zip(sources, pool.map(lambda source: resources(target, *source), sources.values()), strict=True))
    print(json.dumps({"kernels": kernels, "variants": variants}))


if __name__ == "__main__":
    main(sys.argv[1])
