"""Flags that several subcommands share."""

import argparse
import json
from typing import Any

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PATCH_OPTIONS = (
    "attn",
    "attn_kwargs",
    "kv",
    "kv_kwargs",
    "chunk_size",
    "max_memory",
    "dense_below",
    "backend",
    "decode",
    "decode_kwargs",
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used; pass a whole number of at least 1")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object; write it as '{{"name": value}}'""")
    return value


def add_method_flags(parser: argparse.ArgumentParser, attn: str = "dense") -> None:
    parser.add_argument("--attn", default=attn, help="dense (exact), sparse or another pattern (default: %(default)s)")
    parser.add_argument("--attn-kwargs", type=json_object, metavar="JSON", help="options of the pattern")
    parser.add_argument("--kv", default="auto", help="auto (exact), int8, int4 or another cache (default: %(default)s)")
    parser.add_argument("--kv-kwargs", type=json_object, metavar="JSON", help="options of the cache")
    parser.add_argument(
        "--decode", default="auto", help="auto, dense, verified (all exact) or sparse (default: %(default)s)"
    )
    parser.add_argument("--decode-kwargs", type=json_object, metavar="JSON", help="options of decoding")
    parser.add_argument("--chunk-size", type=positive, metavar="N", help="tokens per step")


def add_patch_flags(parser: argparse.ArgumentParser, attn: str = "dense") -> None:
    add_method_flags(parser, attn)
    parser.add_argument("--max-memory", metavar="SIZE", help="limit for the device, weights included, such as 22GiB")
    parser.add_argument("--dense-below", type=int, metavar="N", help="shorter contexts run dense")
    parser.add_argument("--backend", default="auto", help="auto, triton or torch")


def patch_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _PATCH_OPTIONS}
