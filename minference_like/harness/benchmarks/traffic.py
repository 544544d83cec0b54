"""Counting the launches and the memory traffic of a call, on real or fake tensors. It says nothing of speed."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_KERNEL = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class Traffic(TorchDispatchMode):
    """An op on a GPU is one launch, unless it only allocates or makes a view. Its tensors cross memory once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()  # By the op's name, or for a Triton launch by the kernel's.
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = {id(x): x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor) and x.is_cuda}
        if tensors and func.namespace != "prim" and not func.is_view and name not in _NO_KERNEL:
            name = args[0].split(".")[1] if func.namespace == "minference_like" else name
            self.launches[name] += 1
            self.bytes[name] += sum(x.nbytes for x in tensors.values())
        return result
