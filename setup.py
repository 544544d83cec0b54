"""Builds the vector kernels for CPUs. Everything else is declared in pyproject.toml.

The extension is optional: where it cannot be compiled, the install succeeds and the PyTorch back end runs.
"""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup


def kernel_files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("minference_like/kernels").rglob(pattern))


vector_kernels = Extension(
    "minference_like.kernels.vector._extension",
    sources=kernel_files("*.c"),
    depends=kernel_files("*.h"),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],  # The stable ABI of Python 3.10.
    py_limited_api=True,
    # The kernels rely on infinities and on the order of sums, so a user's -ffast-math must not apply.
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=fast", "-fvisibility=hidden"],
    libraries=["m"],
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python lacks this ABI.
    setup()
else:
    setup(ext_modules=[vector_kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
