"""A decoding step: all rows go through a layer at once, and straight to one kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..caches import recurrent
from ..kernels.host import host_is_faster
from ..kernels.masks import Mask
from ..kernels.merge import with_sinks
from ..memory import usage
from ..memory.placement import device_of
from ..patterns import Context
from .call import Call, LayerMemo, Queries, Step
from .prefill import Prefill
from .spec import LayerSpec


def layer(forward: Callable[..., Any], call: Call, layer: LayerSpec, hidden: Tensor, kwargs: dict[str, Any]) -> Any:
    """The layer's result. If memory runs out it is None, and the rest of the call goes on in chunks."""
    metadata, spec, length = call.metadata, call.patch.spec, call.metadata.length
    step = Step(call, layer, slice(0, metadata.batch), length - hidden.shape[1], length, LayerMemo(), length)
    try:
        return step.run(forward, hidden, kwargs)
    except (RuntimeError, MemoryError) as error:
        if spec.shards > 1 or not usage.is_out_of_memory(error):
            raise
        cause = str(error)
    if layer.recurrent:
        recurrent.restore(call.state.recurrent[layer.index], call.before.states[layer.index])
    call.prefill = Prefill(call.state, metadata, call.state.chunk_size, tuple(map(device_of, spec.modules)), True)
    call.prefill.make_room(layer.index, hidden.shape[:2].numel(), cause)
    return None


def _skimmed(step: Step, queries: Queries) -> Tensor:
    """Under a policy that picks its own keys, for one row and one query at a time."""
    q, store, source, valid = queries.q, step.kv.store, step.source(), step.visible(queries.q.device)
    out = q.new_empty(*q.shape[:3], source.value_width)
    for row, start in enumerate(step.starts):
        for at in range(q.shape[2]):
            stop = step.start + at + 1
            context = Context(
                q[row : row + 1, :, at : at + 1], source.rows(row, 1).from_zero(start, stop), stop - 1 - start,
                queries.scale, queries.engine, step.layer.index, sinks=queries.sinks,
                valid=None if valid is None else valid[row : row + 1, start:stop],
                memo=store.summaries(step.rows.start + row),
            )  # fmt: skip
            out[row, :, at] = store.policy.decode(context)[0, :, 0]
    return out


def attend(step: Step, queries: Queries) -> Tensor:
    q, store = queries.q, step.kv.store
    if store.policy.skims:
        return _skimmed(step, queries)
    source, on_cpu = step.source(), store.on_host and store.policy.host_attention
    if on_cpu is None:
        on_cpu = host_is_faster(q, source)
    mask = Mask(step.start, step.window, valid=step.visible(q.device))
    return with_sinks(queries.engine.attend(q, source, queries.scale, mask, on_cpu=on_cpu), queries.sinks)
