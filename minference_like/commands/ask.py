"""Answer questions about files, which are read only once."""

import argparse
import contextlib
import functools
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..errors import InputError, OptionError, warn
from ..utils.sources import read_sources
from . import flags


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_text_flags(parser)
    add = parser.add_argument
    add("questions", metavar="QUESTION", nargs="*", help="with none, they are read from the keyboard")
    flags.add_model_flags(parser)
    add("--system", metavar="TEXT", help="a system message")
    add("--chat", action="store_true", help="each question sees the earlier ones and their answers")
    add("--json", action="store_true", help="print a list with one object for each question")
    add("--cache-dir", metavar="DIR", help="keep what was read there, so that the next run need not read it")
    add("--cache-size", metavar="SIZE", help="the most that this folder may hold (default: 200GiB)")
    add("--max-new-tokens", type=flags.positive, default=256, metavar="N")
    flags.add_patch_flags(parser)


def more_questions(program: str, rest: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(program, usage="%(prog)s FILE [QUESTION ...] [flags]; --help lists the flags")
    parser.add_argument("questions", nargs="*")
    return list(parser.parse_args(rest).questions)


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


def _check(a: argparse.Namespace) -> None:
    if not all(question.strip() for question in a.questions):
        raise InputError("A question is empty. Give each in quotes after the file.")
    if a.system is not None and not a.system.strip():
        raise InputError("--system is empty. Give it some text, or leave it out.")
    if "-" in (a.file, *a.more) and not a.questions:
        raise InputError("Standard input holds the text, so questions cannot be typed. Give them as arguments.")
    if a.cache_size is not None and a.cache_dir is None:
        raise OptionError("--cache-size limits the folder of --cache-dir. Give that too, or leave it out.")
    if a.tensor_parallel and (a.cache_dir is not None or not a.questions or "-" in (a.file, *a.more)):
        raise OptionError(
            "Under --tensor-parallel all processes must read and ask the same. Give files and questions as arguments, "
            "and leave out --cache-dir."
        )
    for question in filter(os.path.isfile, a.questions):
        warn(
            f"{question} is taken as a question, although a file has that name. To read it too, pass --file before it."
        )


def _in_one_prompt(
    model: Any, tokenizer: Any, text: str, system: str | None, question: str, *args: Any, **options: Any
) -> Any:
    """So that an evicting cache chooses its tokens with the question in view."""
    from .. import chat
    from ..document.reading import Reply, patch_of
    from ..patches.long_text import check_length

    check_length(patch_of(model), tokenizer, text)
    ids = chat.prompt_ids(tokenizer, f"{text.rstrip()}\n\n{question}", system)
    return Reply(chat.generate(model, tokenizer, ids, *args, **options), len(ids), 0)


def _print_json(replies: Iterable[tuple[str, Any, float]], read_now: int, reading_seconds: float) -> None:
    """Reading the text counts towards the first question. After a failure, the answers so far are still printed."""
    records: list[dict[str, Any]] = []
    try:
        for question, reply, seconds in replies:
            record = {"question": question, **reply._asdict(), "seconds": round(seconds + reading_seconds, 3)}
            records.append({**record, "cached_tokens": reply.cached_tokens - read_now})
            read_now, reading_seconds = 0, 0.0
    finally:
        if records or sys.exc_info()[0] is None:
            print(json.dumps(records, indent=1))


def _timed(reply: Callable[[str], Any], questions: Iterable[str]) -> Iterator[tuple[str, Any, float]]:
    for question in questions:
        began = time.perf_counter()
        yield question, reply(question), time.perf_counter() - began


def _answer(a: argparse.Namespace, model: Any, tokenizer: Any, text: str, cache: Any) -> None:
    from transformers import TextStreamer

    from .. import Document

    began, read_now = time.perf_counter(), 0
    reply: Callable[..., Any]
    if len(a.questions) == 1 and cache is None:
        reply = functools.partial(_in_one_prompt, model, tokenizer, text, a.system)
    else:
        document = (Document if cache is None else cache.read)(model, tokenizer, text, a.system)
        reply, read_now = (document.chat() if a.chat else document).reply, 0 if document.was_loaded else document.tokens
    questions = a.questions or _typed_questions()
    if a.json:
        replies = _timed(lambda question: reply(question, a.max_new_tokens), questions)
        return _print_json(replies, read_now, time.perf_counter() - began)
    for question in questions:
        if len(a.questions) > 1:
            print(f"> {question}")
        reply(question, a.max_new_tokens, streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
        if len(a.questions) != 1:
            print(flush=True)


def run(arguments: argparse.Namespace) -> None:
    _check(a := arguments)
    text = read_sources([a.file, *a.more], a.encoding, without=a.cache_dir)
    import torch

    from .. import DocumentCache, chat, load

    for words in filter(None, (*a.questions, a.system)):
        chat.check_text(words)
    cache = None if a.cache_dir is None else DocumentCache(a.cache_dir, *[a.cache_size] * (a.cache_size is not None))
    model, tokenizer = load(a.model, **flags.load_options(a))
    follows = a.tensor_parallel and torch.distributed.get_rank()
    with contextlib.redirect_stdout(io.StringIO()) if follows else contextlib.nullcontext():
        _answer(a, model, tokenizer, text, cache)
    if a.tensor_parallel:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
