"""What an evaluation runs: its options, checked, and its examples."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import OptionError, warn
from ..utils.settings import check_choice, check_int
from . import data, prompts, results, synthetic
from .folder import digest
from .rules import rouge
from .tasks import TASKS, choose

Records = Iterable[Mapping[str, Any]]


@dataclass
class Evaluation:
    """What to run. Making one checks every option and every example, all before a model is needed."""

    tasks: str | Iterable[str]
    output_dir: str | os.PathLike[str] = "results"
    max_seq_length: int = 100_000  # Prompt plus new tokens. Negative: never cut.
    num_eval_examples: int = -1  # The first so many; -1 is all.
    start_example_id: int = 0
    max_new_tokens: int | None = None  # In place of each task's own.
    data_dir: str | os.PathLike[str] | None = None
    dataset: Records | Mapping[str, Records] | None = (
        None  # A `datasets.Dataset` or other records, or one for each task.
    )
    synthetic: bool = False
    seed: int = 0
    templates: str | os.PathLike[str] | Mapping[str, str] | None = None
    rules: str = "published"
    rewrite: bool = False
    verbose: bool = False
    progress: bool = True
    _sources: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.tasks, self.wording = choose(self.tasks, self.synthetic), prompts.read_templates(self.templates)
        check_choice("rules", self.rules, results.RULES)
        check_int("start_example_id", self.start_example_id, 0)
        if self.num_eval_examples != -1:
            check_int("num_eval_examples", self.num_eval_examples, self.start_example_id + 1)
        if self.synthetic:
            synthetic.check_length("max_seq_length", self.max_seq_length)
        elif not isinstance(self.max_seq_length, int) or self.max_seq_length >= 0:
            check_int("max_seq_length", self.max_seq_length, 4)
        if self.max_new_tokens is not None:
            check_int("max_new_tokens", self.max_new_tokens, 1)
        if self.synthetic + (self.data_dir is not None) + (self.dataset is not None) > 1:
            raise OptionError(
                "synthetic, data_dir and dataset each say where the examples come from. Pass only one of them."
            )
        if os.path.isfile(self.output_dir):
            raise OptionError(f"output_dir={self.output_dir} is a file. Give a folder.")
        if self.seed and not self.synthetic:
            raise OptionError("seed decides only the synthetic examples. Add --synthetic, or leave it out.")
        if "longbook_sum_eng" in self.tasks:
            rouge()
        if self.dataset is not None:
            given = self.dataset if isinstance(self.dataset, Mapping) else {self.tasks[0]: self.dataset}
            if missing := [task for task in self.tasks if task not in given]:
                raise OptionError(
                    f"dataset has no records for {missing[0]}. Pass a dict from each task to its records."
                )
            self._sources = {task: list(x) if isinstance(x, Iterator) else x for task, x in given.items()}
        elif not self.synthetic:
            self._sources = {task: data.task_file(task, self.data_dir) for task in self.tasks}
        for task in () if self.synthetic else self.tasks:
            for _ in self.examples(task, tokenizer=None):  # Each is checked as it is read.
                pass
        self.new_tokens = {task: self._room_to_answer(task) for task in self.tasks}

    def _room_to_answer(self, task: str) -> int:
        wanted = self.max_new_tokens or TASKS[task].max_new_tokens
        if not 0 < self.max_seq_length <= wanted + 1:
            return wanted
        fewer = min(500, self.max_seq_length // 2)
        warn(f"{task}'s {wanted} new tokens leave no room in max_seq_length={self.max_seq_length}, so it gets {fewer}.")
        return fewer

    def budget(self, task: str) -> int | None:
        return self.max_seq_length - self.new_tokens[task] if self.max_seq_length > 0 else None

    def examples(self, task: str, tokenizer: Any) -> Iterator[tuple[int, Callable[[], Mapping[str, Any]], str]]:
        """(id, a way to get the record, a digest of it) for the examples that were asked for."""
        stop, template = None if self.num_eval_examples == -1 else self.num_eval_examples, self.wording[task]
        if not self.synthetic:
            index = None
            for index, record in islice(
                enumerate(data.examples(task, template, self._sources[task])), self.start_example_id, stop
            ):
                content = [record.get(name) for name in ("context", "input", "answer", "options")]
                yield index, functools.partial(dict, record), digest(content)
            if index is None:
                raise OptionError(
                    f"{task} has no example from start_example_id={self.start_example_id} on. Pass a lower one."
                )
            return

        def tokens(record: Mapping[str, Any]) -> int:
            return len(prompts.encode(tokenizer, template, record))

        for index in range(self.start_example_id, stop or max(synthetic.COUNT, self.start_example_id + 1)):
            yield (
                index,
                functools.partial(synthetic.example, task, index, self.seed, self.budget(task) or 0, tokens),
                "",
            )

    def first_prompt(self, tokenizer: Any) -> list[int]:
        task = next(iter(self.tasks))
        records = (get() for _, get, _ in self.examples(task, tokenizer))
        return prompts.cut_middle(prompts.encode(tokenizer, self.wording[task], next(records)), self.budget(task))
