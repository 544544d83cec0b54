import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def smollm():
    """The name of a small real model. Tests that use it skip where it cannot be downloaded, except in CI."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Qwen2 with a byte tokenizer and a chat template, saved under a name that says nothing."""
    from support import byte_tokenizer, tiny

    folder = tmp_path_factory.mktemp("some-folder")
    tiny("qwen2", vocab_size=260).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
