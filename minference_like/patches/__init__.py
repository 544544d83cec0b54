"""Everything that touches a Transformers model: the registry, the wrappers and their undo."""

from . import families as families
