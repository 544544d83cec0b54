"""Learning from vLLM's model runners whose request each row of a batch is, and how long its whole prompt is.

The selector needs both, and vLLM's attention metadata has neither.
"""

import functools
from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any, NamedTuple


class Batch(NamedTuple):
    requests: list[str]
    prompt_tokens: list[int]
    alive: Container[str]  # The requests that have not ended.
    resumed: Container[str]  # Those that begin or begin again in this step, in pages that are new to them.


_Rows = tuple[list[str], list[int], Container[str]]
BATCH: ContextVar[Batch | None] = ContextVar("minference_like_batch", default=None)  # None in vLLM's dummy runs.


def _of_v1(runner: Any, prepared: Any) -> _Rows:
    rows = runner.input_batch
    return list(rows.req_ids), rows.num_prompt_tokens[: rows.num_reqs].tolist(), runner.requests


def _of_v2(runner: Any, prepared: Any) -> _Rows:
    states = runner.req_states
    return prepared.req_ids, states.prompt_len.np[prepared.idx_mapping_np].tolist(), states.req_id_to_index


def _watch(runner_class: Any, preparing: str, read: Callable[[Any, Any], _Rows]) -> None:
    prepare, execute = getattr(runner_class, preparing), runner_class.execute_model

    @functools.wraps(prepare)
    def prepare_and_tell(runner: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(runner, scheduled, *args, **kwargs)
        resumed = {x.req_id for x in scheduled.scheduled_new_reqs} | scheduled.scheduled_cached_reqs.resumed_req_ids
        BATCH.set(Batch(*read(runner, prepared), resumed))
        return prepared

    @functools.wraps(execute)
    def execute_and_forget(*args: Any, **kwargs: Any) -> Any:
        try:
            return execute(*args, **kwargs)
        finally:
            BATCH.set(None)

    setattr(runner_class, preparing, prepare_and_tell)
    runner_class.execute_model = execute_and_forget


@functools.cache
def watch_runner(is_v2: bool) -> None:
    if is_v2:
        from vllm.v1.worker.gpu import model_runner

        _watch(model_runner.GPUModelRunner, "prepare_inputs", _of_v2)
    else:
        from vllm.v1.worker import gpu_model_runner

        _watch(gpu_model_runner.GPUModelRunner, "_prepare_inputs", _of_v1)
