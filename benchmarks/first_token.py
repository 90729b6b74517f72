"""The example's time to its first token from a cold start, at Llama-3-8B's shapes with random weights.

The clock runs from the launch of a fresh process until it has the token. That process has an empty Triton cache and no
tuning file, and finds neither a vendor library nor nvcc. The exit status is 1 if it fails or misses the target.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

TARGET_SECONDS = 60
HERE = Path(__file__).resolve().parent
LLAMA, PROCESS = HERE / "models" / "Llama-3-8B.json", HERE / "first_token_process.py"

_NVCC = '#!/bin/sh\n: > "$0.called"\necho "nvcc is not to be used here" >&2\nexit 1\n'


def cold_environment(scratch: Path) -> dict[str, str]:
    """An nvcc that only fails comes first on the path, since the real one may share a folder with the C compiler."""
    nvcc = scratch / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(_NVCC)
    nvcc.chmod(0o755)
    (scratch / "overrides.yaml").touch()
    dropped = ("TOKENSPEED_KERNEL_", "TRITON_CACHE_", "TRITON_REMOTE_CACHE_")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
        "PATH": os.pathsep.join([str(nvcc.parent), os.environ.get("PATH", os.defpath)]),
        "CUDA_HOME": str(scratch),
        "CUDA_PATH": str(scratch),
        "CUDA_CACHE_PATH": str(scratch / "driver"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TOKENSPEED_KERNEL_TUNING_FILE": str(scratch / "tuning.json"),
        "TOKENSPEED_KERNEL_OVERRIDES_FILE": str(scratch / "overrides.yaml"),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quant", choices=["fp8"], help="quantize the layers' weights while loading, as the example does")
    add("--prompt-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--config", type=Path, default=LLAMA, metavar="FILE", help="another Llama's config.json, with no target")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU has no target")
    args = parser.parse_args(argv)
    if args.prompt_tokens < 1:
        parser.error("--prompt-tokens must be at least 1")
    try:
        config = args.config.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {args.config}: {error.strerror}")

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "config.json").write_bytes(config)
        command = [sys.executable, str(PROCESS), folder, args.device, str(args.prompt_tokens), args.quant or "none"]
        environment, launched = cold_environment(scratch), time.time()
        status = subprocess.run(command, env=environment, check=False).returncode
        if (scratch / "bin" / "nvcc.called").exists():
            print("Something called nvcc, so there is no result.", file=sys.stderr)
            return 1
        if status:
            print(f"The example's process ended with status {status}.", file=sys.stderr)
            return 2 if status == 2 else 1
        report = json.loads((scratch / "report.json").read_text())
        compiled = sum(path.suffix in (".cubin", ".hsaco") for path in (scratch / "triton").rglob("*"))

    print(f"{report['about']}, {os.cpu_count()} host cores")
    print(f"{args.config.stem}, {args.quant or 'unquantized'}, a prompt of {args.prompt_tokens} tokens")
    last = launched
    for phase, ended in report["ends"].items():
        print(f"{ended - last:7.1f} s  {phase}")
        last = ended
    has_target = args.device == "cuda" and args.config.resolve() == LLAMA
    missed = has_target and last - launched >= TARGET_SECONDS
    verdict = f" (target {TARGET_SECONDS} s, {'missed' if missed else 'met'})" if has_target else ""
    print(f"{last - launched:7.1f} s  to the first token{verdict}, with {compiled} kernels compiled")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
