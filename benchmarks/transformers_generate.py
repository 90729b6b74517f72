"""The speed and memory of `optimize`d transformers models against their targets, on random weights of real sizes.

    transformers_generate.py run MODEL {plain,compiled,optimized} [--only WHAT ...] >> results.jsonl
    transformers_generate.py compare results.jsonl

`run` measures one mode in a process of its own, and prints a line of JSON for each figure. `compiled` is a static
cache, which transformers compiles into CUDA graphs. `compare` holds the figures to the targets, and its exit status is
1 if one is missed. A token's time is the difference between 136 and 8 new tokens after a prompt of 1024, so it holds no
prefill and no set-up. Run `optimized` twice, so that `start` has a warm compile cache; the last figure counts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock

from tokenspeed_kernel.integrations.transformers import optimize, report

_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8), {"head_dim": 128, "vocab_size": 128256}),
    "Llama-3.2-1B": ("llama", (2048, 8192, 16, 32, 8), {"head_dim": 64, "vocab_size": 128256}),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8), {"head_dim": 128, "vocab_size": 151936}),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), {"head_dim": 128, "vocab_size": 151936, **_EXPERTS}),
}
PROMPT, FEW, MANY, BATCH, REQUESTS, CALLS = 1024, 8, 136, 32, 256, 1000
# The mode to beat, and by what factor. None stands for any model.
SPEEDUPS = {
    ("token", "Llama-3-8B"): ("compiled", 1.5),
    ("token", "Llama-3.2-1B"): ("compiled", 2.2),
    ("token", "Qwen3-0.6B"): ("compiled", 3.0),
    ("token", "Qwen3-30B-A3B"): ("plain", 5.0),
    ("token_batch", None): ("compiled", 1.3),
    ("generate_batch", None): ("plain", 1.5),
    ("first_token", None): ("plain", 1.0),
}
# The most that a figure may be: seconds, kernels compiled, and MiB.
LIMITS = {"start": 10.0, "new_lengths": 0.0, "memory": 1.0}


class Run:
    """Each public method warms up, and returns the function that then measures one figure."""

    def __init__(self, config: Any, mode: str, device: torch.device) -> None:
        self.device, self.vocabulary, self.mode = device, config.vocab_size, mode
        self.extra = {"cache_implementation": "static"} if mode == "compiled" else {}
        with device:
            self.model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
        self._start = self._timed(lambda: optimize(self.model)) if mode == "optimized" else 0.0

    def _timed(self, work: Callable[[], object]) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - start

    def _generate(self, new: int, batch: int = 1, prompt: int | None = None) -> float:
        ids = torch.randint(10, self.vocabulary, (batch, prompt or PROMPT), device=self.device)
        arguments = {"attention_mask": torch.ones_like(ids), "min_new_tokens": new, "max_new_tokens": new}
        seconds = self._timed(lambda: self.model.generate(ids, **arguments, pad_token_id=0, **self.extra))
        if self.mode == "optimized" and (reason := report(self.model).last_fallback):
            raise RuntimeError(f"generate did not take the fast loop: {reason}")
        return seconds

    def start(self) -> Callable[[], float]:
        """Seconds for `optimize` and the first `generate`."""
        seconds = self._start + self._generate(MANY)
        return lambda: seconds

    def token(self, batch: int = 1) -> Callable[[], float]:
        """Milliseconds for a decode step."""
        for new in MANY, FEW, MANY:
            self._generate(new, batch)

        def step() -> float:
            return 1e3 * (self._generate(MANY, batch) - self._generate(FEW, batch)) / (MANY - FEW)

        return lambda: statistics.median(step() for _ in range(3))

    def token_batch(self) -> Callable[[], float]:
        return self.token(BATCH)

    def first_token(self) -> Callable[[], float]:
        """Milliseconds for a `generate` of one token."""
        self._generate(1)
        return lambda: 1e3 * statistics.median(self._generate(1) for _ in range(5))

    def generate_batch(self) -> Callable[[], float]:
        """Seconds for requests of mixed lengths, on a manager that has served as many before."""
        lengths = random.Random(0).choices(range(PROMPT // 32, PROMPT), k=REQUESTS)
        config = transformers.GenerationConfig(max_new_tokens=MANY, do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]
        # Room for every request, in transformers' pages of 256 tokens, and no more, so that runs can share a GPU.
        pages = sum(-(-(length + MANY) // 256) + 1 for length in lengths)
        batching = transformers.ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=4 * PROMPT)

        def serve() -> None:
            # New tokens each time, or the cache would have every prefix.
            prompts = [torch.randint(10, self.vocabulary, (length,)).tolist() for length in lengths]
            results = self.model.generate_batch(prompts, config, batching, progress_bar=False, persistent_manager=True)
            if [len(result.generated_tokens) for result in results.values()] != [MANY] * REQUESTS:
                raise RuntimeError("generate_batch did not finish every request")

        serve()
        return lambda: self._timed(serve)

    def new_lengths(self) -> Callable[[], float]:
        """Kernels that Triton compiles or loads for new lengths of the prompt."""
        import triton

        self._generate(FEW)
        kernels: list[str] = []
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.listener = lambda *, src, **_: kernels.append(src.name)
            for length in 1, 2, 7, 16, 33, 100, 255, 256, 513, PROMPT - 1, 2 * PROMPT + 1:
                self._generate(FEW, prompt=length)
        if kernels:
            print(json.dumps({"compiled": kernels}))
        return lambda: len(kernels)

    def memory(self) -> Callable[[], float]:
        """MiB by which allocated or reserved memory grows over calls of varied lengths, after a tenth of them."""
        lengths, levels = random.Random(0), []
        self._generate(FEW)
        for _ in range(CALLS):
            self._generate(lengths.randint(1, FEW), prompt=lengths.randint(1, PROMPT))
            levels.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        growth = max(last - first for first, last in zip(levels[CALLS // 10], levels[-1], strict=True))
        return lambda: growth / 2**20


FIGURES = {
    "plain": ["token", "token_batch", "first_token", "generate_batch"],
    "compiled": ["token", "token_batch"],
    "optimized": ["start", "token", "token_batch", "first_token", "new_lengths", "memory", "generate_batch"],
}


@contextlib.contextmanager
def _turn(wait_for: Path | None) -> Iterator[None]:
    while wait_for is not None and not wait_for.exists():
        time.sleep(0.2)
    with FileLock(Path(tempfile.gettempdir()) / "transformers_generate.lock"):
        yield


def run(name: str, mode: str, only: Sequence[str] | None, wait_for: Path | None, device: torch.device) -> None:
    kind, sizes, others = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **others)
    config.max_position_embeddings = 8 * PROMPT
    measured = Run(config, mode, device)
    figures = {figure: getattr(measured, figure)() for figure in FIGURES[mode] if not only or figure in only}
    print(json.dumps({"ready": name, "mode": mode}), flush=True)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    with _turn(wait_for):
        for figure, measure in figures.items():
            row = {"model": name, "mode": mode, "figure": figure, "value": round(measure(), 4), "device": card}
            print(json.dumps(row | {"transformers": transformers.__version__}), flush=True)


def compare(files: Sequence[Path]) -> int:
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines() if '"figure"' in line]
    values = {(row["model"], row["figure"], row["mode"]): row["value"] for row in rows}
    outcomes = []
    for (model, figure, mode), ours in sorted(values.items()):
        if mode != "optimized":
            continue
        if figure in LIMITS:
            outcomes.append(ours <= LIMITS[figure])
            text = f"at most {LIMITS[figure]:g}"
        else:
            peer, factor = SPEEDUPS.get((figure, model)) or SPEEDUPS[figure, None]
            if (theirs := values.get((model, figure, peer))) is None:
                print(f"{model:14} {figure:15} {ours:9.3f}  no {peer} run to compare with")
                continue
            outcomes.append(theirs >= factor * ours)
            text = f"{theirs / ours:.2f} times {peer} ({theirs:g}), target {factor:g}"
        print(f"{model:14} {figure:15} {ours:9.3f}  {text}: {'met' if outcomes[-1] else 'MISSED'}")
    return 0 if outcomes and all(outcomes) else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("run").add_argument
    add("model", choices=MODELS)
    add("mode", choices=FIGURES)
    add("--only", nargs="+", choices=FIGURES["optimized"], metavar="WHAT", help=", ".join(FIGURES["optimized"]))
    add("--wait-for", type=Path, metavar="FILE", help="warm up beside other runs, and take turns once this exists")
    commands.add_parser("compare").add_argument("files", nargs="+", type=Path, metavar="RESULTS")
    args = parser.parse_args(argv)
    if args.command == "compare":
        return compare(args.files)
    if unknown := set(args.only or ()) - set(FIGURES[args.mode]):
        parser.error(f"{args.mode} has no figure {min(unknown)}; it has {', '.join(FIGURES[args.mode])}")
    if not torch.cuda.is_available():
        parser.error("run needs a GPU")
    run(args.model, args.mode, args.only, args.wait_for, torch.device("cuda"))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
