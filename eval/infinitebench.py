"""`minference-like eval`, with MInference's default folders: ../results, and ../data if the task files are there."""

import argparse
import sys
from pathlib import Path

sys.path.insert(
    0, str(Path(__file__).resolve().parent.parent)
)  # So that it runs from a checkout with nothing installed.

from minference_like.commands import main  # noqa: E402

if __name__ == "__main__":
    peek = argparse.ArgumentParser(add_help=False)
    peek.add_argument("--task", default="")
    peek.add_argument("--synthetic", action="store_true")
    given, _ = peek.parse_known_args()
    files = [Path("../data", f"{'passkey' if task == 'all' else task}.jsonl") for task in given.task.split(",")]
    data = ["--data_dir", "../data"] if all(map(Path.is_file, files)) and not given.synthetic else []
    sys.exit(main(["eval", "--output_dir", "../results", *data, *sys.argv[1:]]))
