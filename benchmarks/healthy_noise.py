"""How far healthy variants drift apart at scale cpu: the evidence for the default tolerances.

    .venv/bin/python benchmarks/healthy_noise.py FOLDER

Trains each model under PyTorch's FSDP on two ranks and under Thunder on one, from a shared start, and prints
the largest error of each check. Runs that FOLDER already holds are judged again and not repeated.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

MODELS = ["Llama-3-8B", "pythia-1b", "falcon-7b", "Gemma-2-2b", "phi-2", "Qwen3-4B"]
SETTINGS = [("bfloat16", 1), ("bfloat16", 45), ("float32", 45)]
CHECKS = ["loss", "gradients", "weights"]


def verdict(folder: Path, model: str, dtype: str, steps: int, seed: int) -> Any:
    case = {
        "title": "Healthy variants",
        "stack": "2026-07",
        "gpus_per_node": 2,
        "model": model,
        "dtype": dtype,
        "flags": {"max_iters": steps, "seed": seed},
        "variants": {"fsdp": {"flags": {"distributed_mode": "fsdp"}}, "thunder": {"flags": {"compile": "thunder_jit"}}},
        "invariants": CHECKS,
    }
    file, out = folder / f"{model}-{dtype}-{steps}.yaml", folder / f"{model}-{dtype}-{steps}"
    file.write_text(json.dumps(case))
    command = ["judge", str(out)] if out.exists() else ["run", str(file), "--scale=cpu", f"--out={out}"]
    return json.loads(
        subprocess.run([sys.executable, "-m", "repro", *command, "--json"], stdout=subprocess.PIPE).stdout
    )


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(f"| dtype | steps | model | status | {' | '.join(CHECKS)} |")
    for dtype, steps in SETTINGS:
        for seed, model in enumerate(MODELS):
            found = verdict(folder, model, dtype, steps, seed)
            values = {each["check"]: each["value"] for each in found["findings"]}
            cells = ["-" if values[check] is None else f"{values[check]:.2g}" for check in CHECKS]
            print(f"| {dtype} | {steps} | {model} | {found['status']} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
