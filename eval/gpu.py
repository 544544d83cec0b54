"""Check, tune and time everything on a real GPU, with no network and no weights. Results are written as they come."""

import argparse
import gc
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # So that it runs from a checkout with nothing installed.

from minference_like import MinferenceError  # noqa: E402
from minference_like.harness.benchmarks import captured  # noqa: E402
from minference_like.harness.benchmarks.card import CHECKS, STAGES, Card  # noqa: E402
from minference_like.harness.benchmarks.speed import line  # noqa: E402
from minference_like.kernels import devices  # noqa: E402
from minference_like.memory import usage  # noqa: E402
from minference_like.memory.gpus import GPUS  # noqa: E402


def check(stage: str):
    """The tests of that name. They run in a process of their own, which a faulty kernel cannot take us down with."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_gpu.py", "-k", f"test_{stage}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = (result.stdout + result.stderr * bool(result.returncode)).strip()
    yield {"summary": output.rpartition("\n")[2], "error": output[-4000:] if result.returncode else None}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu.jsonl"))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--small", action="store_true", help="toy sizes, which also run on a CPU")
    parser.add_argument("--seconds", type=float, default=480, help="start no further case after this long")
    parser.add_argument("--captured", type=Path, metavar="FILE", help="real heads, from eval/capture.py")
    parser.add_argument("--gpu", choices=GPUS, help="whose rates the cost model takes; by default this one's, if known")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.small):
        parser.error("there is no CUDA or ROCm GPU; pass --small to try the script on the CPU")
    try:
        heads = captured.load(arguments.captured) if arguments.captured else None
    except MinferenceError as error:
        parser.error(str(error))
    card = Card(
        torch.device("cuda", 0) if torch.cuda.is_available() else devices.HOST, arguments.small, heads, arguments.gpu
    )
    began, failures = time.perf_counter(), 0
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w") as file:

        def write(stage: str, record: dict) -> None:
            nonlocal failures
            failures += bool(record.get("error"))
            record = {"stage": stage, "at": round(time.perf_counter() - began), **record}
            print(json.dumps(record), file=file, flush=True)
            print(line(record), flush=True)

        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        note = "figures named modelled come from the cost model; only the stage 'captured' has real attention structure"
        write("setup", {"version": 1, "device": name, "torch": torch.__version__, "small": card.small, "note": note})
        for stage in arguments.stages:
            try:
                records = check(stage) if stage in CHECKS else getattr(card, stage)()
                while (in_time := time.perf_counter() - began < arguments.seconds) and (record := next(records, None)):
                    write(stage, record)
                if not in_time:
                    write(stage, {"error": f"out of time; run again with --stages {stage}"})
            except Exception:  # One stage's failure must not cost the others their turn on the GPU.
                write(stage, {"error": traceback.format_exc()[-1500:]})
            records = None
            gc.collect()
            usage.release(card.device)
    print(f"{failures} failed; results are in {arguments.out}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
