"""`Document`: prefill a text once, then ask about it many times."""

import contextlib
import inspect
import json
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import GenerationMixin

from . import chat
from .caches import saving
from .caches.state import Generation, Transaction
from .errors import FormatError, InputError, MinferenceError, OptionError, UnsupportedCallError, warn
from .memory import usage
from .memory.fit import Job
from .memory.placement import device_of
from .patches.adoption import adopt, new_cache
from .patches.api import find_patch
from .patches.changes import follow_changes
from .patches.compat import CACHE
from .patches.identity import differences, identity, identity_of_format_1, lossy_reading, storage_of
from .patches.images import without_image_offsets
from .patches.long_text import check_length
from .patches.planning import arrange
from .patches.state import Patch
from .utils.files import atomic
from .utils.settings import check_int

FORMAT, VERSION = "minference_like.document", 2
_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}
_DAMAGE = (
    SafetensorError,
    struct.error,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
_REMEMBERING = threading.RLock()  # Held while a model that remembers its prompts works for a document.


def _patch_of(model: Any) -> Patch:
    if (patch := find_patch(model)) is None or not patch.spec.top.can_generate():
        raise UnsupportedCallError(
            "A Document needs a patched language model. Call minference_like.patch(model) first."
        )
    follow_changes(patch)
    return patch


@contextlib.contextmanager
def _fresh_positions(patch: Patch) -> Iterator[None]:
    """Keep what the model remembers of other prompts out of this one's positions."""
    spec, rotary = patch.spec, patch.spec.rotary
    kinds, zero = getattr(rotary, "rope_type", ""), torch.zeros(1, 1, 1, device=device_of(spec.modules[0]))
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    remembers = {"dynamic", "longrope"} & set(kinds.values()) or any("rope_deltas" in vars(x) for x in spec.path)
    with _REMEMBERING if remembers else contextlib.nullcontext(), without_image_offsets(spec):
        for layer_type, kind in kinds.items():
            if "dynamic" in kind:  # It keeps the scale of the longest context so far, until it meets a short one.
                rotary(zero, zero[0].long(), *filter(None, [layer_type]))
        yield


def _check_options(model: Any, options: dict[str, Any]) -> None:
    if any(options.get(name, value) != value for name, value in _ONE_SEQUENCE.items()):
        raise OptionError("A Document answers with one sequence on its own cache. Leave out beams and cache options.")
    known = {*vars(model.generation_config), "tokenizer", "assistant_tokenizer", "logits_to_keep"}
    known |= {name for kind in (GenerationMixin, type(model)) for name in inspect.signature(kind.generate).parameters}
    if unknown := options.keys() - (known - {"inputs"}):
        raise OptionError(
            f"ask has no option {min(unknown)!r}. Pass settings of generate, such as do_sample or streamer."
        )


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
        patch = _patch_of(model)
        check_length(patch, tokenizer, text)
        ids, turn = chat.OpenTurn.of(tokenizer, text.rstrip())
        self._open(model, tokenizer, torch.tensor(ids), turn, lossy_reading(patch.options, len(ids)))
        self._state.generation = Generation(max_new_tokens=256)
        with _fresh_positions(patch):
            model(input_ids=chat.on_device(self.ids, model), logits_to_keep=1, use_cache=True, **{CACHE: self._cache})
        self._state.generation = None
        if self._state.length != self.tokens:
            raise UnsupportedCallError(
                "This adapter adds tokens of its own to every prompt, so a question cannot go on from the text. "
                "Call model.generate on the whole prompt."
            )
        self._identity = identity(patch.spec, tokenizer, self.ids)
        self._seal()

    def _open(self, model: Any, tokenizer: Any, ids: torch.Tensor, turn: chat.OpenTurn, reading: str | None) -> None:
        patch = _patch_of(model)
        self.model, self.tokenizer, self.ids, self._turn, self._reading = model, tokenizer, ids, turn, reading
        self._cache, self._lock, self._storage = new_cache(patch.spec), threading.Lock(), storage_of(patch.options)
        self._state = adopt(self._cache, patch.spec, patch.options.policy)
        self._name = os.path.basename((model.config.name_or_path or "").rstrip("/"))

    def _seal(self) -> None:
        """Sealed tokens are never quantised later, so each question meets the same cache."""
        for layer in self._state.attention.values():
            layer.store.seal(as_it_is=True)

    @property
    def tokens(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Document({self.tokens:,} tokens)"

    def _check_model(self, patch: Patch) -> None:
        now = identity(patch.spec, self.tokenizer, self.ids)
        differing = differences(self._identity, now)
        if differing == ["weights", "active adapter"] and now["active adapter"] is None:
            warn(
                "The adapter that read this document is gone, and the weights have changed. Unless that adapter was "
                "merged into them, read the text again with a new Document."
            )
        elif differing:
            raise UnsupportedCallError(
                f"The model's {' and '.join(differing)} changed after this document was read. "
                "Read the text again with a new Document, or ask the model that read it."
            )

    def ask(self, question: str, max_new_tokens: int = 256, **options: Any) -> str:
        """The answer, greedy by default. `options` go to `generate`, such as `streamer` or `do_sample`."""
        if not isinstance(question, str) or not question.strip():
            raise InputError("The question is empty, or is not text. Pass a string with something in it.")
        check_int("max_new_tokens", max_new_tokens, 1)
        chat.check_text(question)
        patch = _patch_of(self.model)
        _check_options(patch.spec.top, options)
        options = {**options, **_ONE_SEQUENCE, CACHE: self._cache}
        ids = torch.cat([self.ids, torch.tensor(self._turn.rest(self.tokenizer, question), device=self.ids.device)])
        self._check_model(patch)
        options.pop("tokenizer", None)  # generate gets ours where it needs one.
        with self._lock, _fresh_positions(patch), Transaction(self._cache, keep=False):
            self._state.stop_recording()
            self._state.begin(until=len(ids) + max_new_tokens)
            return chat.generate(self.model, self.tokenizer, ids, max_new_tokens, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache to one safetensors file. An earlier file stays whole until the new one is."""
        with self._lock, Transaction(self._cache):
            state, count = self._state, len(self._cache.layers)
            facts = {
                "model": self._name,
                "identity": self._identity,
                "storage": self._storage,
                "reading": self._reading,
                "ending": self._turn.ending,
                "first_width": state.first_width,
                "layers": [saving.describe(state.attention[i]) if i in state.attention else None for i in range(count)],
            }
            tensors = {"ids": self.ids, **dict(saving.named_tensors(state.attention))}
            tensors.update(saving.state_tensors(state.recurrent))
            try:
                with atomic(path) as file:
                    saving.write(file, tensors, {"format": FORMAT, "version": str(VERSION), "facts": json.dumps(facts)})
            except (FileNotFoundError, IsADirectoryError) as error:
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
        patch, self = _patch_of(model), cls.__new__(cls)
        if not os.path.isfile(path):
            raise InputError(f"There is no saved document at {path}. Give the file that Document.save wrote.")
        try:
            with safe_open(path, "pt") as file:
                self._restore(model, tokenizer, file, path)
        except _DAMAGE as error:
            if isinstance(error, MinferenceError) or usage.is_out_of_memory(error):
                raise
            raise FormatError(
                f"{path} is truncated, damaged or no saved document ({error}). Save the document again."
            ) from error
        if self._reading not in (None, lossy_reading(patch.options, self.tokens)):
            warn(
                f"{path} was read with {self._reading}, which is lossy, and its answers rest on that reading. "
                "For the model's present options, read the text again."
            )
        return self

    def _restore(self, model: Any, tokenizer: Any, file: Any, path: str | os.PathLike[str]) -> None:
        patch, metadata = _patch_of(model), file.metadata() or {}
        version = _version(path, metadata)
        read, facts = saving.Reader(file, path, has_checksums=version > 1), json.loads(metadata["facts"])
        ids = read("ids").to(torch.get_default_device(), copy=True)
        if getattr(patch.spec.top, "is_quantized", False):  # On some CPUs, bitsandbytes repacks on first use.
            with _fresh_positions(patch), torch.no_grad():
                model(input_ids=chat.on_device([0], model), use_cache=False)
        self._identity = identity(patch.spec, tokenizer, ids)
        found = self._identity if version > 1 else identity_of_format_1(patch.spec, tokenizer)
        if differing := differences(facts["identity"], found):
            raise FormatError(
                f"{path} was saved with another model ({facts['model'] or 'unnamed'}), which differs in its "
                f"{' and '.join(differing)}. Load it with that model, or read the text again with this one."
            )
        if facts["storage"] != (storage := storage_of(patch.options)):
            raise FormatError(
                f"{path} was saved with {facts['storage']}, and the model has {storage}. "
                "Patch it with the saved options."
            )
        turn = chat.OpenTurn(facts["ending"]) if version > 1 else chat.OpenTurn()
        self._open(model, tokenizer, ids, turn, facts.get("reading"))
        state = self._state
        places = arrange(patch, state, Job(1, past=self.tokens, future=256), is_prompt=True).devices
        for index, layer in state.attention.items():
            saving.restore(layer, index, facts["layers"][index], read, self.tokens, places[index])
        for index, mixer in state.recurrent.items():
            saving.restore_state(mixer, index, read, self.tokens, places[index])
        state.first_width = facts.get("first_width")
        self._seal()


def _version(path: object, metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise FormatError(f"{path} is not a saved document. Give a file that Document.save wrote.")
    if not 1 <= (version := int(metadata["version"])) <= VERSION:
        raise FormatError(
            f"{path} has format version {version}, and this release reads 1 to {VERSION}. Upgrade minference_like."
        )
    return version
