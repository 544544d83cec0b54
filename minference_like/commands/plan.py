"""Say whether a prompt fits, from the model's config alone."""

import argparse
from typing import Any

from ..errors import OptionError
from ..memory.gpus import GPUS
from . import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="Hub id, folder, or glm-4-9b-1m, llama-3-8b-1m or qwen2.5-7b-1m")
    parser.add_argument("--tokens", required=True, help="length of the prompt, such as 160000, 128K or 1M")
    parser.add_argument(
        "--gpu",
        metavar="GPU",
        action="append",
        default=[],
        help=f"a size such as 24GiB, or {', '.join(GPUS)}; repeat it for more",
    )
    parser.add_argument("--host", metavar="SIZE", help="host memory that may be used")
    parser.add_argument("--batch-size", type=flags.positive, default=1, metavar="N")
    parser.add_argument("--num-beams", type=flags.positive, default=1, metavar="N")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--dtype", help="float32, float16 or bfloat16 (default: the config's)")
    parser.add_argument("--weights", help="int4 or int8, for quantised weights")
    parser.add_argument("--cpu-embedding", action="store_true", help="keep the embedding table on the host")
    parser.add_argument("--tensor-parallel", action="store_true", help="GPUs share every layer")
    flags.add_method_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.tensor_parallel and len(arguments.gpu) < 2:
        raise OptionError("--tensor-parallel needs more than one GPU. Give --gpu once for each.")
    for gpu in arguments.gpu:
        if gpu.lower() not in GPUS and (gpu[:1].isalpha() or (gpu.isdecimal() and len(gpu) < 7)):
            raise OptionError(
                f"--gpu {gpu} has no unit, and is none of {', '.join(GPUS)}. Give its memory, as in 24GiB."
            )
    from .. import plan

    sizes = [f"{GPUS[gpu.lower()].memory_gib}GiB" if gpu.lower() in GPUS else gpu for gpu in arguments.gpu]
    limits: dict[Any, str] = {**dict(enumerate(sizes)), **({"cpu": arguments.host} if arguments.host else {})}
    names = ("batch_size", "num_beams", "max_new_tokens", "dtype", "weights", "cpu_embedding", "tensor_parallel")
    options = {name: getattr(arguments, name) for name in names}
    print(plan(arguments.model, arguments.tokens, limits or None, **options, **flags.patch_options(arguments)))
