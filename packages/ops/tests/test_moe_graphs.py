"""Expert layers as a serving engine runs them on a GPU: in CUDA graphs, on side streams, and at any batch size."""

import copy

import pytest
import torch
import torch.distributed as dist

import tokenspeed_kernel as tk
from tokenspeed_kernel.selection import kernel_objective

pytestmark = pytest.mark.gpu

KINDS = ["unquant", "fp8", "mxfp4", "nvfp4"]
BATCHES = [1, 40, 700]  # one for each way of grouping tokens by expert
SIZES = {"num_experts": 32, "top_k": 4, "hidden_size": 256, "intermediate_size": 128}
GROUPED = {"routing_method_type": 2, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@pytest.fixture
def make_step(device, make_experts, make_tokens):
    class Step:
        def __init__(self, kind, tokens, sizes=SIZES, **planned):
            config = GROUPED | {"correction_bias": torch.linspace(0, 0.1, sizes["num_experts"], device=device)}
            options = {"routing_config": config} if kind == "fp8" else {"bias": kind == "mxfp4"}
            self.w = make_experts(kind, dtype=torch.bfloat16, device=device, module=True, **sizes, **options)
            self.kind, self.plan = kind, tk.moe_plan(kind, **{"solution": "triton"} | planned)
            self.x, self.logits = make_tokens(self.w, tokens, torch.bfloat16)
            tk.moe_process_weights(self.plan, self.w)

        def __call__(self, **options):
            return tk.moe_apply(self.plan, self.x, self.w, self.logits, **options)

        def refill(self, seed):
            x, logits = make_tokens(self.w, len(self.x), torch.bfloat16, seed)
            self.x.copy_(x)
            self.logits.copy_(logits)

        def capture(self, **options):
            self(**options)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = self(**options)
            return graph, result

        def check(self, result):
            expected = tk.moe_apply(tk.moe_plan(self.kind, solution="reference"), self.x, self.w, self.logits).float()
            error = (result - expected).norm(dim=1) / expected.norm(dim=1)
            assert error.max() < (0.12 if self.kind == "fp8" else 0.02)  # the FP8 kernel may round activations

    return Step


@pytest.mark.parametrize("objective", ["default", "determinism"])
@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_step_follows_new_tokens_and_routes(make_step, kind, tokens, objective):
    with kernel_objective(objective):
        step = make_step(kind, tokens)
    graph, result = step.capture()
    for seed in 2, 3, 4:
        step.refill(seed)
        if seed == 3:
            step.logits[:, 8:12] += 20  # every token picks the same experts
        graph.replay()
        step.check(result)
        assert torch.equal(result, step())


def test_the_routers_can_be_captured(make_step):
    step, graph = make_step("fp8", 9), torch.cuda.CUDAGraph()

    def route(**options):
        bias = step.w.routing_config["correction_bias"]
        grouped = tk.moe_sigmoid_bias_topk(step.logits, bias, 4, n_group=4, topk_group=2, **options)
        return *tk.moe_softmax_topk(step.logits, 4, **options), *grouped

    route()
    with torch.cuda.graph(graph):
        result = route()
    step.refill(2)
    graph.replay()
    torch.testing.assert_close(result, route(solution="reference"))


@pytest.mark.parametrize("tokens", BATCHES[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_survives_a_larger_eager_call(device, make_step, kind, tokens):
    step = make_step(kind, tokens)
    graph, result = step.capture()
    make_step(kind, 2048)()
    canaries = [torch.full((size,), 7.0, device=device) for size in (32, 1024, 8192, 1 << 20) for _ in range(8)]
    step.refill(2)
    graph.replay()
    step.check(result)
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("tokens", BATCHES)
def test_two_streams_share_no_scratch(make_step, tokens):
    steps, streams = [make_step("unquant", tokens) for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    steps[1].refill(2)
    expected, results = [step() for step in steps], []
    torch.cuda.synchronize()
    for step, stream in zip(steps, streams, strict=True):
        with torch.cuda.stream(stream):
            # A launch on another stream would run while this one sleeps, and read the zeros.
            x = step.x.clone()
            step.x.zero_()
            torch.cuda._sleep(20_000_000)
            step.x.copy_(x)
            results.append([step() for _ in range(20)])
    torch.cuda.synchronize()
    assert all(torch.equal(result, one) for each, one in zip(results, expected, strict=True) for result in each)


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_never_waits_for_the_gpu(make_step, kind, tokens):
    step = make_step(kind, tokens)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(result)


def test_scratch_grows_with_the_choices_and_not_with_the_experts(device, make_step):
    def peak(experts):
        step = make_step("unquant", 4096, SIZES | {"num_experts": experts})
        step()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    assert 0 < peak(256) < 1.5 * peak(16)


def test_one_plan_serves_a_layer_on_the_gpu_and_on_the_cpu(make_step):
    step = make_step("nvfp4", 5, solution=None)
    result = tk.moe_apply(step.plan, step.x.cpu(), copy.deepcopy(step.w).cpu(), step.logits.cpu())
    step.check(result.to(step.x.device))
    step.check(step())


def test_an_all_to_all_of_fixed_size_can_be_captured(device, make_step, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0, device_id=device)
    graph = None
    try:
        step = make_step("unquant", 5, a2a_backend="torch")
        step.check(step())
        graph, result = step.capture(max_num_tokens_per_gpu=8)
        step.refill(2)
        graph.replay()
        step.check(result)
    finally:
        if graph is not None:
            graph.reset()  # NCCL waits for its graphs before it shuts down
        dist.destroy_process_group()
