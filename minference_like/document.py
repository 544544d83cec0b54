"""`Document`: prefill a text once, then ask about it many times."""

import json
import os
import threading
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import DynamicCache

from . import chat
from .caches import CACHES, saving
from .checkpoints import weights_digest
from .errors import FormatError, InputError, OptionError, UnsupportedCallError
from .files import atomic
from .patches import generation, placement
from .patches.adoption import adopt
from .patches.api import find_patch
from .patches.compat import CACHE
from .patches.state import Patch
from .planning.fit import Job
from .settings import check_int

FORMAT, VERSION = "minference_like.document", 1
_PROBE = "A probe of the tokenizer: 12345, naïve, 你好.\n"
# Settings that change the cache without changing a weight. Only those that are set count, under names of our own list,
# so that a new default in Transformers does not orphan saved files.
_SETTINGS = ("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "dual_chunk_attention_config", "seq_length")


def _patch_of(model: Any) -> Patch:
    if (patch := find_patch(model)) is None or not patch.top.can_generate():
        raise UnsupportedCallError(
            "A Document needs a patched language model. Call minference_like.patch(model) first."
        )
    return patch


def _forget_lengths(patch: Patch) -> None:
    """Dynamic RoPE keeps the scale of the longest context so far, until it meets a short one."""
    device = placement.device_of(patch.layers[0])
    patch.part("rotary")(torch.zeros(1, 1, 1, device=device), torch.zeros(1, 1, dtype=torch.long, device=device))


def _identity(patch: Patch, tokenizer: Any) -> dict[str, Any]:
    """What must be the same for a cache to be of use."""
    config = patch.base.config
    rope = {**config.rope_parameters, "partial_rotary_factor": config.rope_parameters.get("partial_rotary_factor", 1.0)}
    identity = {
        "architecture": config.model_type,
        "dtype": str(patch.base.dtype),
        "settings": [[getattr(config, name, None) for name in _SETTINGS], patch.family.shape(config, 1).windows],
        "positions": {name: value for name, value in rope.items() if value is not None and name != "type"},
        "weights": weights_digest(patch.base),
        "tokenizer": chat.encode(tokenizer, _PROBE),
    }
    return json.loads(json.dumps(identity))  # type: ignore[no-any-return]


def _storage(patch: Patch) -> dict[str, Any]:
    """The `kv` options that decide what is stored, as opposed to where."""
    policy = patch.options.policy
    name = next((name for name, kind in CACHES.items() if type(policy) is kind), type(policy).__name__)
    options = {key: value for key, value in asdict(policy).items() if key not in ("offload", "host_attention")}
    return {"kv": name, **options} if policy.rounds or policy.evicts else {"kv": "auto"}


class Document:
    """A text that a patched model has read. Each question sees the text and none of the other questions."""

    def __init__(self, model: Any, tokenizer: Any, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise InputError("The document is empty, or is not text. Pass a string with something in it.")
        self._open(model, tokenizer, torch.tensor(chat.user_turn(tokenizer)[0] + chat.encode(tokenizer, text.rstrip())))
        with generation.expecting(256):
            model(input_ids=self.ids[None].to(model.device), logits_to_keep=1, use_cache=True, **{CACHE: self._cache})
        self._seal()

    def _open(self, model: Any, tokenizer: Any, ids: torch.Tensor) -> None:
        patch = _patch_of(model)
        _forget_lengths(patch)
        self.model, self.tokenizer, self.ids = model, tokenizer, ids
        self._cache, self._lock, self._storage = DynamicCache(), threading.Lock(), _storage(patch)
        adopt(self._cache, patch.options.policy, patch.family.shape(patch.base.config, 1).windows, patch.family.latent)

    def _seal(self) -> None:
        """Sealed tokens are never rounded or dropped later, so cropping a question off restores the cache exactly."""
        for layer in self._cache.layers:
            layer.store.seal(as_it_is=True)
            layer.record_past = True

    @property
    def tokens(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Document({self.tokens:,} tokens)"

    def ask(self, question: str, max_new_tokens: int = 256, **options: Any) -> str:
        """The answer, greedy by default. `options` go to `generate`, such as `streamer` or `do_sample`."""
        if not isinstance(question, str) or not question.strip():
            raise InputError("The question is empty, or is not text. Pass a string with something in it.")
        check_int("max_new_tokens", max_new_tokens, 1)
        options = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, **options}
        if (options["num_beams"], options["num_return_sequences"], options["use_cache"]) != (1, 1, True):
            raise OptionError("A Document answers with one sequence on its own cache. Leave out beams and use_cache.")
        _forget_lengths(_patch_of(self.model))
        turn = chat.encode(self.tokenizer, f"\n\n{question}") + chat.user_turn(self.tokenizer)[1]
        ids = torch.cat([self.ids, torch.tensor(turn)])
        with self._lock:
            try:
                return chat.generate(self.model, self.tokenizer, ids, max_new_tokens, **options, **{CACHE: self._cache})
            finally:
                for layer in self._cache.layers:
                    layer.crop(self.tokens - layer.get_seq_length())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one safetensors file. An earlier file stays whole until the new one is."""
        with self._lock:
            layers = self._cache.layers
            facts = {
                "model": self.model.config.name_or_path
                and os.path.basename(self.model.config.name_or_path.rstrip("/")),
                "identity": _identity(_patch_of(self.model), self.tokenizer),
                "storage": self._storage,
                "layers": [saving.describe(layer) for layer in layers],
            }
            tensors = {"ids": self.ids, **dict(saving.named_tensors(layers))}
            if (width := getattr(self._cache, "first_width", None)) is not None:
                facts["first_width"] = width
            try:
                with atomic(path) as file:
                    saving.write(file, tensors, {"format": FORMAT, "version": str(VERSION), "facts": json.dumps(facts)})
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
                raise InputError(
                    f"Cannot save to {path}: {error.strerror}. Give a file name in an existing folder."
                ) from None

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> "Document":
        """`Document.load(model, tokenizer, path)`, for the model that saved it. The path may also come first."""
        if args and isinstance(args[0], str | os.PathLike):
            args, kwargs = args[1:], {**kwargs, "path": args[0]}
        return cls._load(*args, **kwargs)

    @classmethod
    def _load(cls, model: Any, tokenizer: Any, path: str | os.PathLike[str]) -> "Document":
        patch = _patch_of(model)
        if not os.path.isfile(path):
            raise InputError(f"There is no saved document at {path}. Give the file that Document.save wrote.")
        try:
            with safe_open(path, "pt") as file:
                facts = _checked(path, file.metadata() or {}, patch, tokenizer)
                self = cls.__new__(cls)
                self._open(model, tokenizer, file.get_tensor("ids").clone())
                layers, shape = self._cache.layers, patch.family.shape(patch.base.config, patch.base.dtype.itemsize)
                homes = placement.arrange(
                    patch, shape, Job(1, past=self.tokens, future=256), layers, is_prompt=True
                ).homes
                for index, (layer, home) in enumerate(zip(layers, homes, strict=True)):
                    layer.store.device = home
                    saving.restore(layer, index, facts["layers"][index], file.get_tensor)
                    layer.record_past = True
                if "first_width" in facts:
                    self._cache.first_width = facts["first_width"]
        except (SafetensorError, json.JSONDecodeError, KeyError, IndexError) as error:
            raise FormatError(
                f"{path} is truncated, damaged or no saved document ({error}). Save the document again."
            ) from None
        return self


def _checked(path: object, metadata: dict[str, str], patch: Patch, tokenizer: Any) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise FormatError(f"{path} is not a saved document. Give a file that Document.save wrote.")
    if (version := metadata.get("version")) != str(VERSION):
        raise FormatError(
            f"{path} has format version {version}, newer than this release's {VERSION}. Upgrade minference_like."
        )
    facts: dict[str, Any] = json.loads(metadata["facts"])
    if differing := [name for name, value in _identity(patch, tokenizer).items() if facts["identity"][name] != value]:
        raise FormatError(
            f"{path} was saved with another model ({facts['model'] or 'unnamed'}), which differs in its "
            f"{' and '.join(differing)}. Load it with that model, or read the text again with this one."
        )
    if facts["storage"] != _storage(patch):
        raise FormatError(
            f"{path} was saved with {facts['storage']}, and the model has {_storage(patch)}. "
            "Patch it with the saved options."
        )
    return facts
