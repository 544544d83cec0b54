"""`patch`, `unpatch` and `report`."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ..caches import CACHES
from ..errors import OptionError, UnsupportedCallError, UnsupportedModelError
from ..kernels import devices
from ..kernels.engine import BACKENDS, Engine
from ..patterns import PATTERNS
from ..planning.limits import Limits, MaxMemory
from ..settings import build, check_choice, check_int
from . import decoder, fusion, generation, head, latent, streaming
from .attention import ConfigView
from .dual_chunk import DualChunk
from .placement import device_of, shards_of
from .registry import family_of
from .reports import Report
from .state import ATTRIBUTE, Options, Patch

Model = TypeVar("Model", bound=nn.Module)
DENSE_BELOW = 2048


def make_options(
    attn: str = "dense",
    attn_kwargs: Mapping[str, Any] | None = None,
    kv: str = "auto",
    kv_kwargs: Mapping[str, Any] | None = None,
    chunk_size: int | None = None,
    max_memory: MaxMemory = None,
    dense_below: int | None = None,
    backend: str = "auto",
    progress: bool | None = None,
    cpu_embedding: bool = False,
    *,
    fuse: bool | None = None,
    **unknown: Any,
) -> Options:
    if unknown:
        known = ", ".join(list(inspect.signature(make_options).parameters)[:-1])
        raise OptionError(f"There is no option {', '.join(map(repr, unknown))}. The options are {known}.")
    if chunk_size is not None:
        check_int("chunk_size", chunk_size, 1)
    dense_below = DENSE_BELOW if dense_below is None else dense_below
    check_int("dense_below", dense_below, 0)
    check_choice("backend", backend, BACKENDS)
    check_choice("progress", progress, (None, False, True))
    check_choice("cpu_embedding", cpu_embedding, (False, True))
    check_choice("fuse", fuse, (None, False, True))
    pattern, policy = build("attn", attn, attn_kwargs, PATTERNS), build("kv", kv, kv_kwargs, CACHES)
    size = None if chunk_size is None else int(chunk_size)
    limits = Limits.parse(max_memory)
    return Options(pattern, policy, size, limits, dense_below, backend, progress, cpu_embedding, fuse=fuse)


def _outermost(model: object) -> Any:
    """The Transformers model inside whatever wraps it, such as an adapter."""
    found = (
        (part for part in model.modules() if isinstance(part, PreTrainedModel))
        if isinstance(model, nn.Module)
        else iter(())
    )
    if (top := next(found, None)) is None:
        raise UnsupportedModelError(
            f"Expected a Transformers model, not a {type(model).__name__}. Pass what from_pretrained returned, "
            "a pipeline's .model, or use minference_like.load(name)."
        )
    return top


def find_patch(model: nn.Module) -> Patch | None:
    return next((vars(part)[ATTRIBUTE] for part in _outermost(model).modules() if ATTRIBUTE in vars(part)), None)


def _describe(model: nn.Module, options: Options) -> Patch:
    """Everything that can refuse a model, before anything is changed."""
    top = _outermost(model)
    base, name, config = top.base_model, type(top).__name__, top.config
    if config.model_type in ("chatglm", "qwen") and not hasattr(config, "legacy_format"):
        raise UnsupportedModelError(
            f"This {name} was built by the checkpoint's own code, which cannot be patched. Load it again with:\n"
            "    minference_like.register_legacy_models()\n"
            f"    model = AutoModelForCausalLM.from_pretrained({config.name_or_path or 'NAME'!r})"
        )
    family = family_of(config)
    patch = Patch(base, top, family, options)
    geometry = family.shape(config, base.dtype.itemsize).geometry
    try:
        _ = patch.part("embedding"), patch.part("norm"), patch.rotary
        for layer in patch.layers:
            attention = layer.get_submodule(family.attention)
            _ = attention.config, family.latent and attention.expand_kv
    except AttributeError as error:
        raise UnsupportedModelError(
            f"{name} is not laid out as the {family.model_type} family is ({error}). Load it without "
            "trust_remote_code, or register a Family with the right attribute names."
        ) from None
    if DualChunk.of(config) is not None and not family.dual_chunk:
        raise UnsupportedModelError(
            f"dual_chunk_attention_config is not implemented for {family.model_type}. Remove it from the config."
        )
    options.pattern.check_model(len(patch.layers), config.num_attention_heads // shards_of(patch))
    options.policy.check_geometry(geometry)
    if options.backend == "triton":
        Engine("triton").backend(device_of(patch.layers[0]), base.dtype, geometry.key_width, geometry.value_width)
    if options.cpu_embedding:
        table, output = patch.part("embedding"), top.get_output_embeddings()
        if output is not None and {id(x) for x in table.parameters()} & {id(x) for x in output.parameters()}:
            raise OptionError(
                "cpu_embedding=True saves nothing here: the head shares the embedding table. Leave it out."
            )
        if hasattr(table, "_hf_hook") or type(table) is not nn.Embedding or shards_of(patch) > 1:
            raise OptionError(
                "cpu_embedding=True needs a plain embedding table, not a mapped, sharded or adapted one. Leave it out."
            )
    return patch


def _move_table(patch: Patch, device: torch.device) -> None:
    table: Any = patch.part("embedding")
    table.weight = nn.Parameter(table.weight.detach().to(device), table.weight.requires_grad)


def _install(patch: Patch) -> None:
    undo, base, top = patch.undo, patch.base, patch.top
    undo.set(base, ATTRIBUTE, patch)
    undo.wrap(base, decoder.forward, patch)
    undo.wrap(patch.part("embedding"), streaming.embed, patch)
    if patch.rotary is not None:
        undo.wrap(patch.rotary, streaming.rotate, patch)
    undo.wrap(patch.part("norm"), streaming.normalise, patch)
    for index, layer in enumerate(patch.layers):
        attention = layer.get_submodule(patch.family.attention)
        undo.wrap(layer, streaming.layer, patch, index)
        undo.set(attention, "config", ConfigView(attention.config))
        if patch.family.latent:
            undo.wrap(attention, latent.keep_compressed, patch, method="expand_kv")
    fusion.install(patch)
    if top is not base and "logits_to_keep" in inspect.signature(top.forward).parameters:
        undo.wrap(base, head.remember_output)
        undo.wrap(top, head.forward, patch)
        undo.wrap(top.get_output_embeddings(), head.project, patch)
    if top.can_generate():
        undo.wrap(top, generation.generate, method="generate")
        undo.wrap(top, generation.prepare_cache, patch, method="_prepare_cache_for_generation")
    if patch.options.cpu_embedding:
        home = device_of(patch.part("embedding"))
        _move_table(patch, devices.HOST)
        patch.embedding_home = home
    patch.active, patch.wrapped = True, patch.layers


def _remove(patch: Patch) -> None:
    if patch.embedding_home is not None:
        _move_table(patch, device_of(patch.layers[0]))
        patch.embedding_home = None
    patch.undo.restore()
    patch.active = False


def apply(model: Model, options: Options) -> Model:
    new, old = _describe(model, options), find_patch(model)
    if old is not None:
        _remove(old)
    try:
        _install(new)
    except BaseException:
        _remove(new)
        if old is not None:
            _install(old)
        raise
    return model


@contextlib.contextmanager
def patched_for_a_while(model: nn.Module, options: Options) -> Iterator[None]:
    """Afterwards the model is stock again, or has its earlier options."""
    earlier = find_patch(model)
    apply(model, options)
    try:
        yield
    finally:
        unpatch(model) if earlier is None else apply(model, earlier.options)


def patch(
    model: Model,
    attn: str = "dense",
    attn_kwargs: Mapping[str, Any] | None = None,
    kv: str = "auto",
    kv_kwargs: Mapping[str, Any] | None = None,
    chunk_size: int | None = None,
    max_memory: MaxMemory = None,
    dense_below: int | None = None,
    backend: str = "auto",
    progress: bool | None = None,
    cpu_embedding: bool = False,
    *,
    fuse: bool | None = None,
    **unknown: Any,
) -> Model:
    """Make this instance stream long prompts, and return it. A second call replaces the first.

    Args:
        attn: "dense" (exact), "sparse", or another named pattern, with its options in `attn_kwargs`.
        kv: "auto" (exact, spilling to host memory), or another named cache, with its options in `kv_kwargs`.
        chunk_size: Tokens per step over the whole batch. By default it follows the device and its memory.
        max_memory: "79GiB" or {0: "76GiB", "cpu": "100GiB"}, weights included. By default the devices are asked.
        dense_below: Shorter contexts run dense under every pattern. 0 turns that off.
        backend: "auto", "triton" or "torch".
        progress: Whether to show a bar. By default, on long prompts in a terminal or notebook.
        cpu_embedding: Keep the embedding table on the host.
        fuse: By default a prompt's RMS norms are fused on a GPU. True also compiles the MLPs, and False fuses nothing.
    """
    settings = (attn, attn_kwargs, kv, kv_kwargs, chunk_size, max_memory, dense_below, backend, progress, cpu_embedding)
    return apply(model, make_options(*settings, fuse=fuse, **unknown))


def unpatch(model: Model) -> Model:
    """Give back the stock model, and the pinned memory that no cache uses. A stock model is returned as it is."""
    if (found := find_patch(model)) is not None:
        _remove(found)
        devices.release_pinned(found.base.device)
    return model


def report(model: nn.Module) -> Report:
    """What the last prompt cost, and where its cache lives."""
    if (found := find_patch(model)) is None:
        raise UnsupportedCallError(
            "This model is not patched, so there is no report. Call minference_like.patch(model) first."
        )
    return found.report or Report(
        Engine(found.options.backend).backend(device_of(found.layers[0]), found.base.dtype, 128, 128)
    )
