"""Show InfiniteBench runs side by side, as a table and a plot."""

import argparse

from .. import plots
from ..harness.results import compare
from . import flags
from .score import add_rules_flag


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run's folder, or a folder of runs")
    parser.add_argument("--plot", default="compare.png", metavar="FILE", help="where to draw (default: %(default)s)")
    parser.add_argument("--no-plot", action="store_true")
    add_rules_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    flags.check_plot(arguments.plot)
    results = compare(arguments.folders, arguments.rules)
    print(results, flush=True)
    if not arguments.no_plot:
        plots.comparison(results).savefig(arguments.plot)
        print(f"\nDrew {arguments.plot}")
