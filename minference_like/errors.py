"""The exceptions and the warning category of the package. Every message names a cause and a remedy."""

import warnings


class MinferenceError(Exception):
    """Base of every error that this package raises on purpose."""


class OptionError(MinferenceError, ValueError):
    """An option is unknown, or its value cannot be used."""


class InputError(MinferenceError, ValueError):
    """A prompt, tensor or file cannot be used."""


class UnsupportedModelError(MinferenceError, ValueError):
    """The architecture, config or checkpoint is not one that we can run faithfully."""


class UnsupportedCallError(MinferenceError, RuntimeError):
    """A patched model was asked for something that it cannot do the way the stock model does."""


class DoesNotFitError(MinferenceError, MemoryError):
    """The prompt needs more memory than there is."""


class FormatError(MinferenceError, ValueError):
    """A stored file is damaged, belongs to another model or has a newer format."""


class NumericsError(MinferenceError, FloatingPointError):
    """Activations left the range of the model's dtype."""


class MinferenceWarning(UserWarning):
    """Category of every warning from this package."""


def warn(message: str) -> None:
    warnings.warn(message, MinferenceWarning, stacklevel=3)
