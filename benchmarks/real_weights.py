"""The example engine beside `transformers` on one checkpoint: the text, the kernels, the logits and the speed.

Both decode greedily in bf16, past any stop token. The exit status is 1 if our logits lie more than twice as far from
`transformers` in float32 as its own do in bf16.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import batching
import checkpoint
import generate
from decoder import Decoder
from tokenspeed_kernel.platform import installed_libraries, platform_for_device
from tokenspeed_kernel.profiling import read_shapes, shape_capture

PROMPT, ROUNDS = "Explain why the sky is blue, and why sunsets are red.", 3


def kernels_of(run: Callable[[], object]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        with shape_capture(path := Path(folder, "shapes.json")):
            run()
        return sorted({shape.kernel_name for shape in read_shapes(path)})


def seconds(run: Callable[[], object]) -> float:
    """The median after one run to warm up. `run` must read its result back from the device."""
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def our_logits(model: Decoder, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """A row for each token of the answer: from the prefill, and then from a decode step on the token before."""
    batch = batching.Batch(model, [len(prompt) + len(answer)])
    rows = [batch.prefill([prompt])[0], *(batch.decode([token])[0].clone() for token in answer[:-1])]
    return torch.cat(rows).float()


def their_logits(model: Any, prompt: list[int], answer: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits: torch.Tensor = model(ids, logits_to_keep=len(answer)).logits
    return logits[0].float()


def compare(name: str, text: str, count: int, device: torch.device) -> bool:
    folder = checkpoint.locate(name, weights=True)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    prompt = generate.encode(tokenizer, checkpoint.read_config(folder), text, bool(tokenizer.chat_template))
    ours = checkpoint.load(folder, torch.bfloat16, device)

    def pretrained(dtype: torch.dtype) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return model.to(device).requires_grad_(False)

    def run_ours() -> list[int]:
        return batching.generate(ours, [prompt], count)[0]

    answer, theirs, ids = run_ours(), pretrained(torch.bfloat16), torch.tensor([prompt], device=device)
    options = {"min_new_tokens": len(answer), "max_new_tokens": len(answer), "do_sample": False}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__, **installed_libraries()}
    print(platform_for_device(device).device_name, *(f"{k} {v}" for k, v in versions.items()), sep=", ")
    print(f"> {text}\n{tokenizer.decode(answer)}\n\nKernels: {', '.join(kernels_of(run_ours))}\n")

    exact, worst = their_logits(pretrained(torch.float32), prompt, answer), []
    print("| Engine | Tokens a second | Mean distance | Largest distance | Same best token |\n|---|--:|--:|--:|--:|")
    for engine, logits, run in (
        ("The example", our_logits(ours, prompt, answer), run_ours),
        ("`transformers`", their_logits(theirs, prompt, answer), lambda: theirs.generate(ids, **options).tolist()),
    ):
        distances = (logits - exact).norm(dim=1) / exact.norm(dim=1)
        same = f"{int((logits.argmax(1) == exact.argmax(1)).sum())} of {len(answer)}"
        print(
            f"| {engine} | {len(answer) / seconds(run):.0f} | {distances.mean():.3f} | {distances.max():.3f} | {same} |"
        )
        worst.append(float(distances.max()))
    return worst[0] <= 2 * worst[1]


def main(argv: Sequence[str] | None = None) -> int:
    parser = generate.Parser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default=PROMPT)
    add("--model", default=generate.DEFAULT_MODEL, help="a folder or a hub name (default: %(default)s)")
    add("--new-tokens", type=generate.number(int, 1), default=128, metavar="N", help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        return int(not compare(args.model, args.prompt, args.new_tokens, generate.find_device(args.device)))
    except generate.ERRORS as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
