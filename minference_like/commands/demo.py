"""Answer a question about a long document, with the stock model beside the patched one."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .. import samples
from ..tables import Table
from ..units import show_bytes
from . import flags

TOPICS = ("execmodel", "exceptions", "objects", "try", "with", "function", "class", "import", "calls", "del", "assert")
QUESTION = "According to the text, what three things does every object have?"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=flags.SMALL_MODEL, help="Hub id or folder (default: %(default)s)")
    flags.add_patch_flags(parser, attn="sparse")


def _answer(name: str, options: dict[str, Any] | None) -> dict[str, Any]:
    from transformers.utils import logging

    from .. import chat, loading, report
    from ..kernels import devices

    logging.disable_progress_bar()
    model, tokenizer = loading.load_stock(name) if options is None else loading.load(name, **options)
    ids = chat.prompt_ids(tokenizer, f"{samples.prose(*TOPICS)}\n\n{QUESTION}")
    began = time.perf_counter()
    with devices.PeakMemory(model.device) as peak:
        answer = chat.generate(model, tokenizer, ids, 24)
    density = 1.0 if options is None else report(model).density
    seconds, device = time.perf_counter() - began, model.device
    return {
        "answer": answer,
        "tokens": len(ids),
        "seconds": seconds,
        "peak": peak.bytes,
        "density": density,
        "device": device,
    }


def run(arguments: argparse.Namespace) -> None:
    results = {}
    for label, options in (("patched", flags.patch_options(arguments)), ("stock", None)):
        print(f"Running the {label} model...", file=sys.stderr)
        # A process each, so that neither inherits the other's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[label] = pool.submit(_answer, arguments.model, options).result()
    first = results["stock"]
    print(f"\n{arguments.model} on {first['device']} read {first['tokens']:,} tokens of the Python language reference.")
    print(f"Question: {QUESTION}\n")
    rows = [
        (label, f"{r['seconds']:.1f} s", show_bytes(r["peak"]), f"{r['density']:.2f}", " ".join(r["answer"].split()))
        for label, r in reversed(results.items())
    ]
    print(Table(rows, ("", "time", "peak memory", "density", "answer")))
