"""Draw where a synthetic pass key is found, by prompt length and depth."""

import argparse
import json
from pathlib import Path

import minference_like as ml
from minference_like import plots
from minference_like.commands import flags
from minference_like.utils.units import parse_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=flags.SMALL_MODEL)
    parser.add_argument("--lengths", nargs="+", type=parse_tokens, default=[1024, 2048, 4096])
    parser.add_argument("--depths", nargs="+", type=float, default=[0, 0.25, 0.5, 0.75, 1])
    parser.add_argument("--trials", type=flags.positive, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/needle.png"))
    flags.add_patch_flags(parser)
    arguments = parser.parse_args()
    try:
        model, tokenizer = ml.load(arguments.model, **flags.patch_options(arguments))
        found = ml.needle_grid(model, tokenizer, arguments.lengths, arguments.depths, arguments.trials)
    except ml.MinferenceError as error:
        parser.exit(1, f"error: {error}\n")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    cells = [{"tokens": length, "depth": depth, "found": share} for (length, depth), share in found.items()]
    arguments.out.with_suffix(".json").write_text(json.dumps({"version": 1, "synthetic": True, "cells": cells}))
    plots.needle(found, f"{arguments.model}, attn={arguments.attn}, kv={arguments.kv}").savefig(arguments.out)
    print(f"Drew {arguments.out}")


if __name__ == "__main__":
    main()
