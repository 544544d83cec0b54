"""Real text for demos and benchmarks, taken from the Python installation so that nothing is downloaded.

It is the work of the Python Software Foundation's contributors, and differs a little between versions of Python.
"""

import argparse
import inspect


def prose(*topics: str) -> str:
    """The running text of the Python language reference, or of the named `help()` topics."""
    from pydoc_data.topics import topics as pages

    paragraphs = (paragraph for name in topics or sorted(pages) for paragraph in pages[name].split("\n\n"))
    running = (p for p in paragraphs if len(p) > 150 and not p.startswith(" ") and "***" not in p and "+--" not in p)
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in running))


def code() -> str:
    """The source of `argparse`."""
    return inspect.getsource(argparse)
