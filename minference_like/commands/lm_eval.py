"""Run lm-evaluation-harness with its own arguments, on a patched model."""

import argparse
import sys

from ..utils.versions import require


def configure(parser: argparse.ArgumentParser) -> None:
    """All arguments are the harness's, so `main` does not parse them."""


def run(arguments: argparse.Namespace) -> None:
    require("lm_eval", "lm-eval")
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.config.evaluate_config import EvaluatorConfig

    from ..harness.lm_eval import NAME

    words, own = list(arguments.words), sys.argv
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", "-C")
    config = finder.parse_known_args(words)[0].config
    runs = words and words[0] not in ("ls", "validate", "-h", "--help")
    if runs and not (config and "model" in EvaluatorConfig.load_yaml_config(config)):
        words = ["run", "--model", NAME, *words[words[0] == "run" :]]  # A later --model takes its place.
    sys.argv = ["minference-like lm-eval", *words]
    try:
        cli_evaluate()
    finally:
        sys.argv = own
