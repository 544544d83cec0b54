"""The benchmark scripts run, on toy sizes. Nothing here judges a time."""

import json
import subprocess
import sys

from support import ROOT

from minference_like.benchmarks.card import STAGES


def script(name, *flags, cwd):
    result = subprocess.run(
        [sys.executable, ROOT / "eval" / name, *map(str, flags)], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def test_gpu_script_in_its_small_mode(tmp_path):
    script("gpu.py", "--small", cwd=tmp_path)
    records = [json.loads(line) for line in (tmp_path / "results/gpu.jsonl").read_text().splitlines()]
    assert {record["stage"] for record in records} >= set(STAGES) - {"tiles"}
    assert not any(record.get("error") for record in records)


def test_speed_script_names_back_ends_and_separates_the_phases(tmp_path, tiny_folder):
    script(
        "speed.py",
        "--attention",
        256,
        "--generation",
        256,
        "--model",
        tiny_folder,
        "--runs",
        1,
        "--no-flex",
        cwd=tmp_path,
    )
    results = {
        (r["benchmark"], r["name"]): r for r in json.loads((tmp_path / "results/speed.json").read_text())["results"]
    }
    assert {"warm_up_seconds", "prefill_seconds", "token_seconds", "backend", "cache"} <= results[
        "generation", "dense"
    ].keys()
    assert all("speed_up" in record for record in results.values()) and ("generation", "stock-chunked") in results
    assert (tmp_path / "results/speed.png").read_bytes().startswith(b"\x89PNG")
