"""Answer questions about a text file, which is read only once."""

import argparse
import os
import sys
from collections.abc import Iterator

from ..errors import InputError, warn
from ..utils.reading import read_text
from . import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("questions", metavar="QUESTION", nargs="*", help="with none, they are read from the keyboard")
    parser.add_argument(
        "--file", dest="more", metavar="FILE", action="append", default=[], help="one more file to read"
    )
    parser.add_argument("--model", default=flags.SMALL_MODEL, help="Hub id or folder (default: %(default)s)")
    parser.add_argument("--encoding", help="of the file, if it is neither UTF-8 nor UTF-16")
    parser.add_argument("--max-new-tokens", type=flags.positive, default=256, metavar="N")
    flags.add_patch_flags(parser)


def more_questions(program: str, rest: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(program, usage="%(prog)s FILE [QUESTION ...] [flags]; --help lists the flags")
    parser.add_argument("questions", nargs="*")
    return list(parser.parse_args(rest).questions)


def _text(paths: list[str], encoding: str | None) -> str:
    """Several files each stand under their name."""
    if len(paths) == 1:
        return read_text(paths[0], encoding)
    return "\n\n".join(f"File {path}:\n\n{read_text(path, encoding).rstrip()}" for path in paths)


def _typed_questions() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    while True:
        if interactive:
            print("Question (empty to stop): ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if line.strip():
            yield line.strip()
        elif interactive or not line:
            return


def run(arguments: argparse.Namespace) -> None:
    text, questions = _text([arguments.file, *arguments.more], arguments.encoding), arguments.questions
    if not all(question.strip() for question in questions):
        raise InputError("A question is empty. Give each in quotes after the file.")
    for question in filter(os.path.isfile, questions):
        warn(
            f"{question} is taken as a question, although a file has that name. To read it too, pass --file before it."
        )
    from transformers import TextStreamer

    from .. import Document, chat, load
    from ..patches.api import find_patch
    from ..patches.long_text import check_length

    for question in questions:
        chat.check_text(question)
    model, tokenizer = load(arguments.model, **flags.patch_options(arguments))
    limit, streamer = arguments.max_new_tokens, TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    if len(questions) == 1:  # One prompt, so that an evicting cache chooses its tokens with the question in view.
        patch = find_patch(model)
        assert patch is not None
        check_length(patch, tokenizer, text)
        ids = chat.prompt_ids(tokenizer, f"{text.rstrip()}\n\n{questions[0]}")
        chat.generate(model, tokenizer, ids, limit, streamer=streamer)
        return
    document = Document(model, tokenizer, text)
    for question in questions or _typed_questions():
        if questions:
            print(f"> {question}")
        document.ask(question, limit, streamer=streamer)
        print(flush=True)
