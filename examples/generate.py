"""Generate text with a Llama or Qwen3 checkpoint, running on tskernel's ops alone. The prompts run as one batch."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars
from transformers import AutoTokenizer

import checkpoint
from batching import Sampling, generate
from tokenspeed_kernel import NoKernelFoundError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a user can cause and fix. Anything else is a bug, and keeps its traceback.
ERRORS = (ValueError, OSError, StrictDataclassError, NoKernelFoundError, torch.OutOfMemoryError)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def number(kind: type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (low <= (value := kind(text)) <= high and value != math.inf):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be finite and {bounds}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def make_parser() -> Parser:
    parser = Parser(prog="generate.py", description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="+", metavar="PROMPT")
    add("--model", default=DEFAULT_MODEL, help="a folder or a hub name (default: %(default)s)")
    add("--raw", action="store_true", help="continue the prompt as it is, without the model's chat template")
    add("--max-new-tokens", type=number(int, 1), default=128, metavar="N", help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--quant", choices=["fp8"], help="quantize the layers' weights while loading, in blocks of 128 x 128")
    add = parser.add_argument_group("sampling", "Greedy, unless one of the first four is given.").add_argument
    add("--temperature", type=number(float, 0), metavar="T", help="1 if only the others are given; 0 is greedy")
    add("--top-k", type=number(int, 1), metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=number(float, 0, 1), metavar="P", help="of those, the fewest that hold this share")
    add("--min-p", type=number(float, 0, 1), metavar="P", help="drop tokens under P times as likely as the best")
    add("--seed", type=number(int, 0, 2**62), default=0, help="prompt i draws with SEED + i (default: 0)")
    return parser


def find_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (known := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        raise ValueError(f"--device {name} is not available; this machine has {', '.join(known)}")
    return torch.device(name)


def encode(tokenizer: Any, config: Any, prompt: str, chat: bool) -> list[int]:
    if not prompt.strip():
        raise ValueError("a prompt is empty")
    prompt.encode()  # bytes that are not UTF-8 raise here, and more clearly than in the tokenizer
    if chat:
        turn = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer.encode(prompt, add_special_tokens=not chat, verbose=False)  # a template has its own
    if len(ids) >= (limit := config.max_position_embeddings):
        raise ValueError(f"a prompt of {len(ids)} tokens leaves no room in the model's context of {limit}")
    if not ids or max(ids) >= config.vocab_size:
        raise ValueError(f"the tokenizer is missing, or does not fit the model's {config.vocab_size} tokens")
    return ids


def run(args: argparse.Namespace) -> None:
    device = find_device(args.device)
    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    settings = {k: v for k in ("temperature", "top_k", "top_p", "min_p") if (v := getattr(args, k)) is not None}
    sampling = Sampling(**settings, seed=args.seed) if settings else None

    disable_progress_bars()
    folder = checkpoint.locate(args.model)
    config = checkpoint.read_config(folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    chat = bool(tokenizer.chat_template) and not args.raw
    prompts = [encode(tokenizer, config, prompt, chat) for prompt in args.prompts]
    stop_ids = checkpoint.read_stop_ids(folder) | {tokenizer.eos_token_id}

    if sys.stderr.isatty():
        enable_progress_bars()  # for the one long download
    model = checkpoint.load(checkpoint.locate(args.model, weights=True), dtype, device, fp8=args.quant == "fp8")
    outputs = generate(model, prompts, args.max_new_tokens, stop_ids, sampling)

    for text, prompt, output in zip(args.prompts, prompts, outputs, strict=True):
        shown = ([] if chat else prompt) + (output[:-1] if output[-1] in stop_ids else output)
        answer = tokenizer.decode(shown, skip_special_tokens=True)
        print(answer if len(prompts) == 1 else f"> {text}\n{answer}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    try:
        run(parser.parse_args(argv))
    except ERRORS as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
