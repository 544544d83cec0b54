"""Answer a question about a text file."""

import argparse

from ..errors import InputError
from ..reading import read_text
from . import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("question", metavar="QUESTION")
    parser.add_argument("--model", default=flags.SMALL_MODEL, help="Hub id or folder (default: %(default)s)")
    parser.add_argument("--encoding", help="of the file, if it is neither UTF-8 nor UTF-16")
    parser.add_argument("--max-new-tokens", type=flags.positive, default=256, metavar="N")
    flags.add_patch_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.file, arguments.encoding)
    if not arguments.question.strip():
        raise InputError("The question is empty. Give one in quotes after the file.")
    from transformers import TextStreamer

    from .. import chat, load

    model, tokenizer = load(arguments.model, **flags.patch_options(arguments))
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ids = chat.prompt_ids(tokenizer, f"{text}\n\n{arguments.question}")
    chat.generate(model, tokenizer, ids, arguments.max_new_tokens, streamer=streamer)
