"""The kernels build for real cards. This reads the compiled code; it runs nothing."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, needs_triton

from minference_like.kernels.tiles import SHARED_BYTES


@needs_triton
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_kernels_fit_use_tensor_cores_and_do_not_spill(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    found = json.loads(subprocess.check_output([sys.executable, ROOT / "tests/compiling.py", arch], env=environment))
    kernels = found["kernels"].items()
    assert len(kernels) >= 12
    assert {name: facts for name, facts in kernels if facts["shared"] > SHARED_BYTES[arch]} == {}
    assert [name for name, facts in kernels if not facts["tensor_cores"] and "fp32" not in name] == []
    assert {name: facts for name, facts in kernels if facts.get("spilled") and not name.startswith("wide")} == {}
    assert set(found["variants"].values()) == {1}, "a change of length compiles a new kernel"
