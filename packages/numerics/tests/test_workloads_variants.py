"""After a warm-up, serving launches no new variant of a Triton kernel, on a simulated H100 and at real sizes.

The launches are intercepted where Triton has worked out their keys, so nothing compiles. That needs a process without
the interpreter, which runs this file:

    python test_workloads_variants.py MOST_REQUESTS LONGEST_PROMPT TRIALS MODEL[:TP[:KV_DTYPE[:WEIGHTS]]]...
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import attrs
import pytest
import torch

from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.workloads import load_model, warm_up
from tokenspeed_kernel.workloads.layers import Maker, attention_block, token_block
from tokenspeed_kernel.workloads.model import Attention, Cache, LatentAttention
from tokenspeed_kernel.workloads.steps import INDEX_FORMS, Batch, Step

ROOT = Path(__file__).parents[3]
CPU = torch.device("cpu")


def test_serving_launches_only_what_the_warm_up_did():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    models = ["Qwen3-8B-FP8", "DeepSeek-V3:8"]
    run = subprocess.run([sys.executable, __file__, "5", "8", "20", *models], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reports = json.loads(run.stdout)
    assert {name: report["missed"] for name, report in reports.items()} == {name: [] for name in models}
    assert {"_rope_kernel", "balanced_attention_kernel", "_draw_kernel"} <= reports["Qwen3-8B-FP8"]["served"].keys()
    assert {"_project_kernel", "_sort_kernel", "merge_kernel"} <= reports["DeepSeek-V3:8"]["served"].keys()
    # Each variant of the sampler takes seconds to compile.
    assert reports["Qwen3-8B-FP8"]["warmed"]["_draw_kernel"] <= 4


def unless_into(product, *args, out=None, **options):
    """The kernels pass `out`, and the probes that load a model do not."""
    return product(*args, **options) if out is None else out


def intercept():
    """Returns the set that each launch's kernel and key go into."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime import driver, jit

    h100 = builtin_platform("h100")
    vendors = {name for name in h100.runtime_features if name.startswith("lib:") and name != "lib:triton"}
    Platform.override(attrs.evolve(h100, runtime_features=h100.runtime_features - vendors))
    driver.set_active(object())
    backend, binders, keys, launched = make_backend(GPUTarget("cuda", 90, 32)), {}, {}, set()

    def run(self, *args, grid, warmup, **options):
        if self.fn not in binders:
            binders[self.fn] = jit.create_function_from_signature(self.signature, self.params, backend)
        _, specialization, options = binders[self.fn](*args, **options)
        launched.add((self.fn.__name__, jit.compute_cache_key(keys, specialization, options)))

    jit.JITFunction.run = run
    # Only torch's own glue computes, so memory is hardly touched, whatever the sizes.
    for name in "mm", "bmm", "addmm", "baddbmm":
        setattr(torch, name, partial(unless_into, getattr(torch, name)))
    Maker.normal = lambda self, *shape, dtype=None: torch.empty(shape, dtype=dtype or self.dtype)
    return launched


def example_decoder(model):
    from decoder import Decoder, Layer, Linear

    def empty(*shape, dtype=model.dtype):
        return torch.empty(shape, dtype=dtype)

    def linear(product):
        p = product.linear
        if p.weights.format == "dense":
            return Linear(empty(p.outputs, p.inputs))
        scales = empty(p.outputs // 128, p.inputs // 128, dtype=torch.float32)
        return Linear(empty(p.outputs, p.inputs, dtype=torch.float8_e4m3fn), None, scales)

    (qkv, a, out, gate_up, down), norm = model.layers[0], empty(model.hidden_size)
    qk_norm = (empty(a.head_dim),) * 2 if a.qk_norm else None
    layer = Layer(norm, linear(qkv), linear(out), norm, linear(gate_up), linear(down), qk_norm)
    head, table = empty(model.vocab_size, model.hidden_size), empty(40960, a.head_dim, dtype=torch.float32)
    return Decoder(head, [layer] * 2, norm, head, table, a.q_heads, a.kv_heads, a.head_dim, 1e-6)


def serve_example(decoder, requests, tokens, rng):
    import batching

    cuts = sorted(rng.sample(range(1, tokens), requests - 1))
    lengths = [end - start for start, end in zip([0, *cuts], [*cuts, tokens], strict=True)]
    filters = [rng.choice(values) for values in ((1, 0.7), (None, 1, 16, 50), (None, 0.9), (None, 0.1), (0, 7))]
    sampling = rng.choice([None, batching.Sampling(*filters)])
    batch = batching.Batch(decoder, [length + rng.randint(1, 2000) for length in lengths], sampling)
    batch.prefill([[0] * length for length in lengths])
    batch.decode([0] * requests)


def serve_blocks(model, kv_dtype, requests, tokens, most_tokens, rng):
    """For what the example does not run, the warm-up's own layers meet batches that it did not choose."""
    make, pdl = Maker(model, CPU), rng.random() < 0.5
    cache = Cache.of(model, make.platform, 64, kv_dtype)
    prefix = rng.randint(1, most_tokens // requests)
    batches = Batch("prefill", requests, tokens), Batch("extend", requests, tokens, prefix)
    for block in dict.fromkeys(block for layer in model.layers for block in layer):
        attends = isinstance(block, Attention | LatentAttention)
        run = attention_block(block, make, cache, 100_000) if attends else token_block(block, make)
        for batch in (*batches, Batch("decode", requests, requests, rng.randint(1, 9999))):
            run(Step(batch, 64, CPU, rng.choice(INDEX_FORMS)) if attends else batch.tokens, pdl)


def main(most_requests, longest, trials, names):
    sys.path.insert(0, str(ROOT / "examples"))
    launched, reports, rng = intercept(), {}, random.Random(0)
    for name in names:
        file, tp, kv_dtype, weights = [*name.split(":"), "", "", ""][:4]
        model = load_model(ROOT / "benchmarks/models" / f"{file}.json", tp=int(tp or 1), weights=weights or None)
        launched.clear()
        warm_up(model, CPU, [most_requests], [longest], kv_dtype=kv_dtype or None)
        warmed = set(launched)
        launched.clear()
        for _ in range(trials):
            requests = round(most_requests ** rng.random())
            most_tokens = min(requests * longest, 40_000)
            tokens = round(requests * (most_tokens / requests) ** rng.random())
            if name in ("Llama-3-8B", "Qwen3-8B-FP8"):
                serve_example(example_decoder(model), requests, tokens, rng)
            serve_blocks(model, kv_dtype or None, requests, tokens, most_tokens, rng)
        counts = [Counter(kernel for kernel, _ in sorted(variants)) for variants in (warmed, launched)]
        reports[name] = {"warmed": counts[0], "served": counts[1], "missed": sorted(launched - warmed)}
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), sys.argv[4:])
