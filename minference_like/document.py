"""`Document`: prefill a text once, then ask about it many times."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from . import chat
from .caches import CACHES, saving
from .caches.state import Generation
from .errors import FormatError, InputError, OptionError, UnsupportedCallError
from .memory.fit import Job
from .memory.placement import device_of
from .patches.adoption import adopt, new_cache
from .patches.api import find_patch
from .patches.compat import CACHE
from .patches.decoder import arrange
from .patches.images import without_image_offsets
from .patches.inspection import layer_config
from .patches.state import Patch
from .utils.checkpoints import weights_digest
from .utils.files import atomic
from .utils.settings import check_int

FORMAT, VERSION = "minference_like.document", 1
_PROBE = "A probe of the tokenizer: 12345, naïve, 你好.\n"
# Settings that change the cache without changing a weight. Only those that are set count, under names of our own list,
# so that a new default in Transformers does not orphan saved files.
_SETTINGS = ("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "dual_chunk_attention_config", "seq_length")


def _patch_of(model: Any) -> Patch:
    if (patch := find_patch(model)) is None or not patch.spec.top.can_generate():
        raise UnsupportedCallError(
            "A Document needs a patched language model. Call minference_like.patch(model) first."
        )
    return patch


@contextlib.contextmanager
def _fresh_positions(patch: Patch) -> Iterator[None]:
    """Keep what the model remembers of other prompts out of this one's positions."""
    spec, rotary = patch.spec, patch.spec.rotary
    # Dynamic RoPE keeps the scale of the longest context so far, until it meets a short one.
    kinds, zero = getattr(rotary, "rope_type", ""), torch.zeros(1, 1, 1, device=device_of(spec.modules[0]))
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in kind:
            rotary(zero, zero[0].long(), *filter(None, [layer_type]))
    with without_image_offsets(spec):
        yield


def _identity(patch: Patch, tokenizer: Any) -> dict[str, Any]:
    """What must be the same for a cache to be of use."""
    spec, config = patch.spec, patch.spec.config
    rope = {"partial_rotary_factor": 1.0, **(getattr(config, "rope_parameters", None) or {})}
    first = layer_config(config, 0)
    identity = {
        "architecture": config.model_type,
        "dtype": str(spec.decoder.dtype),
        "settings": [[getattr(first, name, None) for name in _SETTINGS], [layer.window for layer in spec.layers]],
        "positions": {name: value for name, value in rope.items() if value is not None and name != "type"},
        "weights": weights_digest(spec.decoder),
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
    """A text that a patched model has read. Each question sees the text and none of the other questions.

    Args:
        model: A patched language model.
        tokenizer: Its tokenizer. The text goes into the user's turn of its chat template.
        text: What to read. The prefill runs here, once.

    Example:
        >>> document = ml.Document(model, tokenizer, text)
        >>> document.ask("Who keeps the lighthouse?")
    """

    def __init__(self, model: Any, tokenizer: Any, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise InputError("The document is empty, or is not text. Pass a string with something in it.")
        self._open(model, tokenizer, torch.tensor(chat.user_turn(tokenizer)[0] + chat.encode(tokenizer, text.rstrip())))
        self._state.generation = Generation(max_new_tokens=256)
        with _fresh_positions(_patch_of(model)):
            model(input_ids=self.ids[None].to(model.device), logits_to_keep=1, use_cache=True, **{CACHE: self._cache})
        self._state.generation = None
        self._seal()

    def _open(self, model: Any, tokenizer: Any, ids: torch.Tensor) -> None:
        patch = _patch_of(model)
        self.model, self.tokenizer, self.ids = model, tokenizer, ids
        self._cache, self._lock, self._storage = new_cache(patch.spec), threading.Lock(), _storage(patch)
        self._state = adopt(self._cache, patch.spec, patch.options.policy)

    def _seal(self) -> None:
        """Sealed tokens are never quantised or dropped later, so rolling a question back restores the cache exactly."""
        for layer in self._state.attention.values():
            layer.store.seal(as_it_is=True)
            layer.held_at = self.tokens
        self._read = self._state.checkpoint()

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
        turn = chat.encode(self.tokenizer, f"\n\n{question}") + chat.user_turn(self.tokenizer)[1]
        ids = torch.cat([self.ids, torch.tensor(turn)])
        with self._lock, _fresh_positions(_patch_of(self.model)):
            try:
                return chat.generate(self.model, self.tokenizer, ids, max_new_tokens, **options, **{CACHE: self._cache})
            finally:
                self._state.roll_back(self._read)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one safetensors file. An earlier file stays whole until the new one is."""
        with self._lock:
            state, count = self._state, len(self._cache.layers)
            facts = {
                "model": self.model.config.name_or_path
                and os.path.basename(self.model.config.name_or_path.rstrip("/")),
                "identity": _identity(_patch_of(self.model), self.tokenizer),
                "storage": self._storage,
                "layers": [saving.describe(state.attention[i]) if i in state.attention else None for i in range(count)],
            }
            tensors = {"ids": self.ids, **dict(saving.named_tensors(state.attention))}
            tensors.update(saving.state_tensors(state.recurrent))
            if state.first_width is not None:
                facts["first_width"] = state.first_width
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
                state = self._state
                places = arrange(patch, state, Job(1, past=self.tokens, future=256), is_prompt=True).devices
                for index, layer in state.attention.items():
                    saving.restore(layer, index, facts["layers"][index], file.get_tensor, places[index])
                for index, mixer in state.recurrent.items():
                    saving.restore_state(mixer, index, file, self.tokens, places[index])
                state.first_width = facts.get("first_width")
                self._seal()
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
