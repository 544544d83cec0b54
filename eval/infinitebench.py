"""`minference-like eval`, with MInference's default folders: ../results, and ../data for task files that are there."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # So that it runs with nothing installed.

from minference_like.commands import main  # noqa: E402

if __name__ == "__main__":
    os.environ.setdefault("MINFERENCE_LIKE_DATA", "../data")
    sys.exit(main(["eval", "--output_dir", "../results", *sys.argv[1:]]))
