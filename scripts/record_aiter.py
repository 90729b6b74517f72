"""Record the signatures of the aiter functions that the AMD wrappers call, for their tests to bind calls to.

    python scripts/record_aiter.py PATH/TO/aiter

aiter cannot be imported without ROCm, so this parses its source.
"""

from __future__ import annotations

import argparse
import ast
import functools
import json
import subprocess
from pathlib import Path

RECORD = Path(__file__).parents[1] / "packages/kernels-amd/tests/aiter_wrappers/signatures.json"
FUNCTIONS = (
    "add_rmsnorm",
    "flash_attn_varlen_func",
    "fused_moe.fused_moe",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_ck",
    "get_CKGEMM_config",
    "mla.mla_decode_fwd",
    "ops.shuffle.shuffle_scale_a16w4",
    "ops.shuffle.shuffle_weight",
    "ops.shuffle.shuffle_weight_a16w4",
    "ops.triton.gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4",
    "paged_attention_v1",
    "rmsnorm",
    "silu_and_mul",
    "tuned_gemm.gemm_a16w16",
    "tuned_gemm.get_GEMM_A16W16_config",
)

Signature = dict[str, str | None]
"""The parameters that a keyword can name, each with the source of its default, or None if it is required."""


@functools.cache
def parse(package: Path, module: str) -> ast.Module:
    path = package.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8"))


def definition(package: Path, path: str) -> ast.FunctionDef:
    """The function `aiter.<path>`. One at the top level comes from the last `import *` that defines it."""
    module, _, name = path.rpartition(".")
    modules = [module]
    if not module:
        imports = [node for node in ast.walk(parse(package, "")) if isinstance(node, ast.ImportFrom)]
        modules = [node.module for node in imports if node.module and node.names[0].name == "*"]
    for candidate in reversed(modules):
        for node in reversed(parse(package, candidate).body):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return node
    raise LookupError(f"{package} does not define aiter.{path}")


def signature(function: ast.FunctionDef) -> Signature:
    args = function.args
    defaults = [*[None] * (len(args.args) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    parameters = zip(args.args + args.kwonlyargs, defaults, strict=True)
    return {parameter.arg: ast.unparse(default) if default else None for parameter, default in parameters}


def signatures(package: Path) -> dict[str, Signature]:
    return {path: signature(definition(package, path)) for path in FUNCTIONS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkout of ROCm/aiter")
    parser.add_argument("--version", help="its version, if git cannot say")
    parser.add_argument("--commit", help="its commit, if git cannot say")
    options = parser.parse_args()

    def git(*arguments: str) -> str:
        answer = subprocess.run(["git", "-C", options.source, *arguments], capture_output=True, text=True)
        if answer.returncode:
            parser.error(f"{answer.stderr.strip()}; pass --version and --commit")
        return answer.stdout.strip()

    record = {
        "version": options.version or git("describe", "--tags"),
        "commit": options.commit or git("rev-parse", "HEAD"),
        "signatures": signatures(options.source / "aiter"),
    }
    RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
