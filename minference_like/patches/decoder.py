"""The wrapper around the decoder's forward: it checks and plans a call, and rolls the cache back if it fails."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..caches.state import CacheState, Transaction
from ..errors import DoesNotFitError, NumericsError
from ..kernels import devices
from ..kernels.engine import Engine
from ..kernels.masks import END
from ..memory import usage
from ..memory.fit import DECODE_AHEAD, Job
from ..memory.placement import Arrangement
from ..memory.shape import Shape
from ..patterns import Dense
from . import images, refusals
from .adoption import adopt, new_cache
from .call import CURRENT, PLACEHOLDER, Call
from .compat import CACHE, take_cache
from .hooks import forward_hooks
from .metadata import AttentionMetadata, padding_mask
from .prefill import Prefill
from .progress import prefill_bar
from .reports import Report
from .sizes import shape_of
from .spec import ModelSpec
from .state import Patch
from .undo import by_keyword


def _hidden_is_watched(spec: ModelSpec) -> bool:
    """Whether a hook could keep hidden states that we would write over."""
    around = [spec.embedding, *spec.tokenwise, *spec.modules]
    around += [x for layer in spec.modules for x in layer.children() if "Norm" in type(x).__name__]
    # Transformers leaves its own hooks in place; they keep nothing unless hidden states are asked for.
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in forward_hooks(around))


def _shape(spec: ModelSpec, may_move_hidden: bool) -> Shape:
    shape = shape_of(spec, spec.decoder.dtype.itemsize, spec.shards)
    # A classification head would meet hidden states on the host. A language model's head fetches them.
    fetched = spec.head is not None or spec.top is spec.decoder
    return replace(shape, can_move_hidden=shape.can_move_hidden and fetched and may_move_hidden)


def arrange(patch: Patch, state: CacheState, job: Job, is_prompt: bool, text_only: bool = True) -> Arrangement:
    """Plan a job on the live devices, and move the cache to match."""
    spec, limits = patch.spec, patch.options.limits
    # A recurrent layer's count of earlier tokens would meet positions on the host.
    shape = _shape(spec, text_only and not (job.past and state.recurrent))
    return patch.placer.arrange(
        spec.top, spec.modules, shape, state.policy, limits, job, state, is_prompt=is_prompt, shards=spec.shards
    )


def longest_prompt(patch: Patch) -> int:
    """The most tokens that a first prompt could have in the memory that is free now."""
    spec, options = patch.spec, patch.options
    job = Job(1, chunk_size=options.chunk_size)
    return patch.placer.longest(spec.top, spec.modules, _shape(spec, True), options.policy, options.limits, job)


def _plan(call: Call, kwargs: dict[str, Any]) -> Prefill | None:
    patch, state, metadata, generation = call.patch, call.state, call.metadata, call.state.generation
    spec, options, size = patch.spec, patch.options, metadata.batch * metadata.tokens
    rows, until = state.planned_for
    if not call.is_prompt and rows == metadata.batch and metadata.length <= until and size <= state.chunk_size:
        return None
    keeps_all = refusals.asked_for("output_hidden_states", kwargs, spec.config)
    in_place = spec.in_place and not keeps_all and not _hidden_is_watched(spec)
    borrowed = tuple(x for x in kwargs.values() if isinstance(x, Tensor) and x.is_floating_point())
    copies = 1 + (kwargs.get("inputs_embeds") is not None) if in_place else len(spec.layers) + 2 if keeps_all else 3
    sizes = [options.chunk_size, generation.chunk_tokens * metadata.batch if generation else None]
    future = generation.tokens_to_come(metadata.length) if generation else None
    if not call.is_prompt:
        future = DECODE_AHEAD if future is None else min(future, DECODE_AHEAD)
    job = Job(
        tokens=metadata.tokens,
        batch=metadata.batch,
        past=metadata.past,
        future=future or 0,
        keeps_cache=call.keeps_cache,
        hidden_copies=copies,
        selects=call.is_prompt and not isinstance(options.pattern, Dense),
        copies_keys=options.pattern.copies_keys(metadata.length),
        keeps_windows=bool(state.undo.length if state.undo else metadata.past and call.opens),
        chunk_size=min(filter(None, sizes), default=None),
    )
    plan = arrange(patch, state, job, call.is_prompt, text_only=not borrowed)
    if not call.is_prompt and size <= plan.chunk_size:
        return None
    return Prefill(
        state, metadata, plan.chunk_size, plan.devices, spec.shards == 1, plan.hidden_on_host, in_place, borrowed
    )


def _begin(patch: Patch, cache: Any, kwargs: dict[str, Any]) -> Call:
    """Check and plan the call, and rewrite `kwargs` for the stock forward."""
    batch, tokens = refusals.prompt_size(kwargs)
    refusals.check_call(patch, kwargs)
    spec, keeps_cache = patch.spec, cache is not None
    cache = new_cache(spec) if cache is None else cache
    state = adopt(cache, spec, patch.options.policy)
    state.check(batch)
    past, generation, policy = state.length, state.generation, patch.options.policy
    is_prompt = not past or (tokens > 1 and not (generation and generation.prompt_length))
    metadata = AttentionMetadata.read(
        padding_mask(spec, kwargs.get("attention_mask"), batch, past, tokens), batch, past, tokens
    )
    metadata.images = images.spans(spec, kwargs, past, past + tokens)
    call = Call(
        patch=patch,
        cache=cache,
        state=state,
        metadata=metadata,
        engine=Engine(patch.options.backend),
        is_prompt=is_prompt,
        keeps_cache=keeps_cache,
        keywords=frozenset(kwargs),
        evicts=not past and keeps_cache and policy.would_evict(max(metadata.counts), len(spec.layers)),
    )
    refusals.check_run(call, kwargs)
    if is_prompt:
        refusals.warn_about_positions(call)
    if policy.rounds:
        for layer in state.attention.values():
            layer.store.note_padding(metadata.valid)
    call.prefill = _plan(call, kwargs)
    if call.prefill is not None:
        refusals.check_chunks(call.prefill, spec, kwargs)
    future = generation.tokens_to_come(metadata.length) if generation else 0
    # A single decoding step lets nothing leave a sliding window.
    call.before = state.begin(0 if not call.opens else END if future is None else metadata.length + future)
    if is_prompt:
        for layer in state.attention.values():
            layer.up_projection = None  # An adapter may have been switched since the last turn.
    if generation:
        generation.prompt_length = generation.prompt_length or metadata.length
    if getattr(spec.decoder, "takes_padding_mask", False):  # Qwen-1 reads the mask, which we are about to take away.
        kwargs["padding_mask"] = metadata.valid
    kwargs.update({CACHE: cache if keeps_cache else None, "attention_mask": torch.empty(PLACEHOLDER, dtype=torch.bool)})
    return call


def _check_range(call: Call) -> None:
    layers, sums = zip(*call.checksums, strict=True)
    if devices.is_fake(sums[0]):
        return
    finite = torch.stack([x.to(sums[0].device) for x in sums]).isfinite().tolist()
    if not all(finite):
        raise NumericsError(
            f"Activations overflowed float16 in layer {layers[finite.index(False)]}. "
            "Load the model with dtype=torch.bfloat16, or with torch.float32 on a GPU without it."
        )


def _report(call: Call, prefill: Prefill, seconds: float, record: int) -> Report:
    spec, engine, device = call.patch.spec, call.engine, prefill.layer_devices[0]
    widest = max(spec.layers, key=lambda layer: layer.head_dim)
    backend = engine.backend(device, spec.decoder.dtype, widest.head_dim, widest.value_dim)
    now = usage.high_water_bytes(device)
    return Report(
        backend="torch" if engine.fell_back else backend,
        kernels=tuple(sorted(engine.used)),
        density=call.tally.density,
        tokens=call.metadata.real_tokens,
        seconds=seconds,
        peak_bytes=now if now > record else prefill.peak_bytes,
        chunk_size=prefill.chunk_size,
        cache_device_bytes=call.state.held_bytes(on_host=False) * call.keeps_cache,
        cache_host_bytes=call.state.held_bytes(on_host=True),
        work=call.tally.work,
        kept_mass=call.tally.kept_mass,
    )


def _run(original: Callable[..., Any], call: Call, kwargs: dict[str, Any]) -> Any:
    token = CURRENT.set(call)
    try:
        with torch.no_grad():
            output = original(**kwargs)
        if call.checksums:
            _check_range(call)
    except (KeyboardInterrupt, DoesNotFitError) as error:
        error.with_traceback(None)  # A notebook keeps the last traceback, and with it every tensor of the call.
        raise
    finally:
        CURRENT.reset(token)
    return output


def forward(original: Callable[..., Any], patch: Patch, *args: Any, **kwargs: Any) -> Any:
    if not patch.active:
        return original(*args, **kwargs)
    kwargs = by_keyword(original, args, kwargs)
    cache = take_cache(kwargs)
    if cache is None and refusals.asked_for("use_cache", kwargs, patch.spec.config):
        cache = new_cache(patch.spec)
    with Transaction(cache):
        return _forward(original, patch, cache, kwargs)


def _forward(original: Callable[..., Any], patch: Patch, cache: Any, kwargs: dict[str, Any]) -> Any:
    call = _begin(patch, cache, kwargs)
    if not call.is_prompt or (prefill := call.prefill) is None:
        return _run(original, call, kwargs)
    began, record = time.perf_counter(), usage.high_water_bytes(prefill.layer_devices[0])
    prefill.bar = prefill_bar(call.metadata.batch * call.metadata.tokens, patch.options.progress)
    try:
        output = _run(original, call, kwargs)
    finally:
        if prefill.bar is not None:
            prefill.bar.close()
    for device in set(prefill.layer_devices):
        devices.synchronize(device)
    patch.placer.lend(output[0])
    patch.report = _report(call, prefill, time.perf_counter() - began, record)
    if patch.options.after_prompt is not None:
        patch.options.after_prompt(patch)
    return output
