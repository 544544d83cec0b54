"""The wrapper around the base model's forward: it checks and plans a call, and rolls the cache back if it fails."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from ..caches.layer import CacheLayer
from ..errors import DoesNotFitError, InputError, NumericsError
from ..kernels import devices
from ..kernels.engine import Engine
from ..patterns import Dense
from ..planning.fit import DECODE_AHEAD, Job
from ..planning.shape import Shape
from . import placement, refusals
from .adoption import adopt
from .compat import CACHE, take_cache
from .dual_chunk import DualChunk
from .generation import GENERATION
from .hooks import forward_hooks
from .padding import Padding
from .progress import prefill_bar
from .reports import Report
from .run import CURRENT, Run
from .state import Patch
from .undo import by_keyword


def _hidden_is_watched(patch: Patch) -> bool:
    """Whether a hook could keep hidden states that we would write over."""
    layers = patch.layers
    around = [patch.part("embedding"), patch.part("norm"), *layers]
    around += [x for layer in layers for name, x in layer.named_children() if name == "input_layernorm"]
    # Transformers leaves its own hooks in place; they keep nothing unless hidden states are asked for.
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in forward_hooks(around))


def _place(run: Run, shape: Shape, kwargs: dict[str, Any]) -> None:
    patch, options, generation = run.patch, run.patch.options, GENERATION.get()
    if not run.is_prompt and run.length <= run.layers[0].planned_until:
        run.chunk_size = run.layers[0].derived["chunk_size"]
        return
    keeps_all = refusals.asked_for("output_hidden_states", kwargs, patch.base.config)
    run.in_place = not keeps_all and not _hidden_is_watched(patch)
    copies = len(run.layers) + 2 if keeps_all else 3 if not run.in_place else 1 if run.borrowed is None else 2
    sizes = [options.chunk_size, generation.chunk_tokens * run.batch if generation else None]
    future = generation.tokens_to_come(run.length) if generation else None
    if not run.is_prompt:
        future = DECODE_AHEAD if future is None else min(future, DECODE_AHEAD)
    job = Job(
        tokens=run.tokens,
        batch=run.batch,
        past=run.past,
        future=future or 0,
        keeps_cache=run.keeps_cache,
        hidden_copies=copies,
        selects=run.is_prompt and not isinstance(options.pattern, Dense),
        copies_keys=options.pattern.copies_keys(run.length),
        chunk_size=min(filter(None, sizes), default=None),
    )
    plan = placement.arrange(patch, shape, job, run.layers, run.is_prompt)
    run.chunk_size, run.hidden_on_host, run.homes = plan.chunk_size, plan.hidden_on_host, plan.homes
    patch.hidden_home = plan.homes[0] if plan.hidden_on_host else None
    run.layers[0].derived["chunk_size"] = plan.chunk_size
    for layer, stage in zip(run.layers, plan.stages, strict=True):
        layer.store.stage = stage


def _begin(patch: Patch, kwargs: dict[str, Any]) -> Run:
    """Check and plan the call, and rewrite `kwargs` for the stock forward."""
    base, options = patch.base, patch.options
    batch, tokens = refusals.prompt_size(kwargs)
    refusals.check_call(patch, kwargs)
    shape = patch.family.shape(base.config, base.dtype.itemsize, placement.shards_of(patch))
    cache = take_cache(kwargs)
    if cache is None and refusals.asked_for("use_cache", kwargs, base.config):
        cache = DynamicCache()
    if cache is None:
        layers = [CacheLayer(options.policy, window, patch.family.latent) for window in shape.windows]
    else:
        layers = adopt(cache, options.policy, shape.windows, patch.family.latent)
    past, generation = layers[0].store.length, GENERATION.get()
    if (held := layers[0].store.pieces()) and held[0].keys.shape[0] != batch:
        raise InputError(
            f"The cache has {held[0].keys.shape[0]} rows and the call {batch}. "
            "Pass as many rows, or widen the cache with cache.batch_repeat_interleave(n)."
        )
    is_prompt = not past or (tokens > 1 and not (generation and generation.is_decoding(cache)))
    padding = Padding.read(kwargs.get("attention_mask"), batch, past, tokens)
    run = Run(
        patch, layers, padding, Engine(options.backend), batch, past, tokens, is_prompt, cache is not None, 0,
        frozenset(kwargs), borrowed=kwargs.get("inputs_embeds"), can_retry=placement.shards_of(patch) == 1,
        dual_chunk=DualChunk.of(base.config),
    )  # fmt: skip
    _place(run, shape, kwargs)
    refusals.check_run(run, kwargs)
    if is_prompt:
        refusals.warn_about_positions(run)
        for layer in layers:
            layer.derived.pop("up", None)  # An adapter may have been switched since the last turn.
    if generation:
        generation.note(cache, run.length)
    if getattr(base, "takes_padding_mask", False):  # Qwen-1 reads the mask, which we are about to take away.
        kwargs["padding_mask"] = padding.valid
    # Transformers passes a 4-D mask on as it is, so this one keeps it from building a length-by-length mask.
    kwargs.update({CACHE: cache, "attention_mask": torch.empty(0, 0, 0, 0, dtype=torch.bool)})
    return run


def _check_range(run: Run) -> None:
    if not run.checksums or devices.is_fake(run.checksums[0]):
        return
    finite = torch.stack([checksum.to(run.checksums[0].device) for checksum in run.checksums]).isfinite().tolist()
    if not all(finite):
        raise NumericsError(
            f"Activations overflowed float16 in layer {finite.index(False)}. "
            "Load the model with dtype=torch.bfloat16, or with torch.float32 on a card without it."
        )


def _report(run: Run, seconds: float, record: int) -> Report:
    engine, home = run.engine, run.homes[0]
    geometry = run.patch.family.shape(run.patch.base.config, 1).geometry
    backend = engine.backend(home, run.patch.base.dtype, geometry.key_width, geometry.value_width)
    now = devices.high_water_bytes(home)
    on_device, on_host = (sum(layer.store.held_bytes(host) for layer in run.layers) for host in (False, True))
    return Report(
        "torch" if engine.fell_back else backend, tuple(sorted(engine.used)), run.tally.density, run.padding.tokens,
        seconds, now if now > record else run.peak_bytes, run.chunk_size,
        on_device, on_host, work=run.tally.work, kept_mass=run.tally.kept_mass,
    )  # fmt: skip


def forward(original: Callable[..., Any], patch: Patch, *args: Any, **kwargs: Any) -> Any:
    if not patch.active:
        return original(*args, **kwargs)
    kwargs = by_keyword(original, args, kwargs)
    run = _begin(patch, kwargs)
    began, record = time.perf_counter(), devices.high_water_bytes(run.homes[0]) if run.is_prompt else 0
    run.bar = prefill_bar(run.batch * run.tokens, patch.options.progress) if run.is_prompt else None
    token = CURRENT.set(run)
    try:
        with torch.no_grad():
            output = original(**kwargs)
        _check_range(run)
    except BaseException as error:
        for layer in run.layers:
            layer.store.link.drain()
            layer.crop(run.past - layer.store.length)
        if isinstance(error, KeyboardInterrupt | DoesNotFitError):
            error.with_traceback(None)  # A notebook keeps the last traceback, and with it every tensor of the call.
        raise
    finally:
        CURRENT.reset(token)
        if run.bar is not None:
            run.bar.close()
    for layer in run.layers:
        layer.slide()
    if run.is_prompt:
        for home in set(run.homes):
            devices.synchronize(home)
        patch.lent.append(weakref.ref(output[0]))
        patch.report = _report(run, time.perf_counter() - began, record)
        if patch.options.after_prompt is not None:
            patch.options.after_prompt(patch)
    return output
