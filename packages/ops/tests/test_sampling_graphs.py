"""`argmax` and `sample` under `torch.compile` and in CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tokenspeed_kernel as tk

both_solutions = pytest.mark.parametrize("solution", ["reference", "triton"])


@pytest.fixture
def compiler(device):
    """A backend that counts its graphs. On a CPU, Inductor would spend most of the time in a C++ compiler."""
    torch.compiler.reset()
    yield CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    torch.compiler.reset()


def batch(rows, size, device, seed=0):
    """Logits, and a tensor for every setting. Some rows are greedy, and each filter is off in some."""
    generator = torch.Generator().manual_seed(seed)

    def pick(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,), generator=generator)]

    tensors = {
        "logits": torch.randn(rows, size, generator=generator).bfloat16(),
        "temperature": pick(0.0, 0.7, 1.0, 1.5),
        "top_k": pick(0, 5, 50, size // 2).int(),
        "top_p": pick(1.0, 0.5, 0.9),
        "min_p": pick(0.0, 0.0, 0.05),
        "seed": torch.randint(2**62, (rows,), generator=generator),
        "offset": pick(0, 17, 2**40),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def test_one_graph_serves_every_batch_size_and_fills_out(device, compiler):
    def step(call, best, drawn):
        tk.argmax(call["logits"], out=best, solution="reference")
        tk.sample(**call, out=drawn, solution="reference")
        call["offset"].add_(1)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler)
    for rows in 3, 17, 5:
        results = []
        for run in compiled, step:
            call = batch(rows, 100, device, rows)
            call["logits"].requires_grad_()
            outs = [torch.full((rows,), -1, dtype=dtype, device=device) for dtype in (torch.int32, torch.int64)]
            run(call, *outs)
            results.append([tensor.tolist() for tensor in (*outs, call["offset"])])
        assert results[0] == results[1]
    assert compiler.frame_count == 1


WORDS = [0, 1, 2, 3, 2**40, -5, 2**63, 2**64 - 1, 2**63 + 5, 7, -(2**63), 2**63 - 1]


@pytest.mark.parametrize(
    ("names", "values", "graphs"),
    [
        (("seed", "offset"), WORDS, 3),  # for the first value, for any, and for those that wrap
        (("top_k",), range(-1, 120, 11), 2),
        (("temperature", "top_p", "min_p"), [step / 11 for step in (5, *range(12))], 2),
    ],
    ids=["seed", "top_k", "floats"],
)
def test_changing_numbers_do_not_keep_recompiling(device, compiler, names, values, graphs):
    def step(logits, settings):
        return tk.sample(logits, solution="reference", **settings)

    logits, compiled = batch(8, 100, device)["logits"], torch.compile(step, fullgraph=True, backend=compiler)
    for value in values:
        settings = {"seed": 0, "offset": 0} | dict.fromkeys(names, value)
        assert torch.equal(compiled(logits, settings), step(logits, settings))
    assert compiler.frame_count <= graphs


def test_a_compiled_call_is_checked_too(compiler):
    compiled = torch.compile(lambda logits: tk.sample(logits, top_p=-1.0), fullgraph=True, backend=compiler)
    with pytest.raises(Exception, match="sample: top_p must be"):
        compiled(torch.zeros(2, 8))


def capture(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.gpu
@both_solutions
@pytest.mark.parametrize("rows", [1, 37])
def test_a_graph_follows_new_logits_and_settings(device, solution, rows):
    call = batch(rows, 50257, device)

    def step():
        return tk.argmax(call["logits"], solution=solution), tk.sample(**call, solution=solution)

    graph, result = capture(step)
    for seed in range(1, 9):
        for name, tensor in batch(rows, 50257, device, seed).items():
            call[name].copy_(tensor)
        graph.replay()
        assert torch.equal(torch.stack(result), torch.stack(step()))


@pytest.mark.gpu
@both_solutions
def test_a_graph_that_advances_its_offset_draws_anew_on_each_replay(device, solution):
    logits, offset = batch(4, 50257, device)["logits"], torch.zeros(1, dtype=torch.int64, device=device)
    settings = {"top_p": 0.9, "seed": torch.arange(4, device=device), "solution": solution}

    def step():
        ids = tk.sample(logits, offset=offset, **settings)
        offset.add_(1)
        return ids

    graph, ids = capture(step)
    offset.zero_()
    seen = set()
    for count in range(5):
        graph.replay()
        assert torch.equal(ids, tk.sample(logits, offset=count, **settings))
        seen.add(tuple(ids.tolist()))
    assert len(seen) == 5


@pytest.mark.gpu
@both_solutions
def test_a_draw_never_waits_for_the_gpu(device, solution):
    call = batch(5, 50257, device) | {"solution": solution}
    expected = tk.sample(**call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ids = tk.sample(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(ids, expected)


@pytest.mark.gpu
def test_batch_sizes_and_numbers_cause_few_compiles(device, monkeypatch):
    triton, compiles = pytest.importorskip("triton"), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiles.append(event["repr"]))
    logits = batch(64, 32000, device)["logits"]
    for rows in range(1, 65):
        tk.argmax(logits[:rows], solution="triton")
        tk.sample(logits[:rows], top_k=rows + 1, top_p=rows / 70, seed=rows, offset=rows - 1, solution="triton")
    assert len(compiles) <= 12, compiles


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiled_calls_without_a_seed_draw_anew(device, compiler):
    def step(logits):
        return torch.stack([tk.sample(logits, solution="reference"), tk.sample(logits, solution="reference")])

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(torch.cat([compiled(torch.zeros(rows, 32000, device=device)) for rows in (8, 8, 5)], 1))
    assert torch.equal(*runs) and len(runs[0].unique()) >= 40


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["graph", "compiled graph", "reduce-overhead"])
def test_each_replay_without_a_seed_draws_anew(device, compiler, way):
    def step():
        return tk.sample(logits, solution="triton")

    torch.manual_seed(0)
    logits, drawn = torch.zeros(8, 32000, device=device), []
    if way == "reduce-overhead":
        compiled = torch.compile(step, fullgraph=True, mode=way)
        drawn = [compiled().clone() for _ in range(8)]
    else:
        graph, ids = capture(step if way == "graph" else torch.compile(step, fullgraph=True))
        for _ in range(8):
            graph.replay()
            drawn.append(ids.clone())
    assert len(torch.cat(drawn).unique()) >= 62


@pytest.mark.gpu
def test_a_replay_draws_what_an_eager_call_would_while_the_capture_stream_is_busy(device):
    logits, graph = torch.zeros(8, 32000, device=device), torch.cuda.CUDAGraph()
    torch.manual_seed(0)
    _, second = (tk.sample(logits, solution="triton") for _ in range(2))
    torch.manual_seed(0)
    tk.sample(logits, solution="triton")
    with torch.cuda.stream(torch.cuda.Stream()):
        # The capture zeroes the generator's offset after this, when the replay is under way.
        torch.cuda._sleep(2**29)
        graph.capture_begin()
        torch.cuda._sleep(2**30)
        ids = tk.sample(logits, solution="triton")
        graph.capture_end()
    graph.replay()
    assert torch.equal(ids, second)
