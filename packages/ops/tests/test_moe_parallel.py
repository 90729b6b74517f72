"""Expert parallelism on two, three and four gloo ranks, against one rank that holds every expert.

Imports are slow, so one fresh process runs this file as a script and forks the four ranks. Two-rank runs use pairs,
and in those of three, which hold 3, 3 and 2 of the 8 experts, the last rank sits out.
"""

import functools
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import tokenspeed_kernel as tk
from tokenspeed_kernel.registry import load_builtin_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo and fork")

COUNTS = (5, 0, 7, 1)  # of tokens, by rank
CAPACITY = 8
CASES = ("softmax", "sigmoid", "given", "one_owner", "bf16", "no_tokens")
SIZES = (2, 3, 4)


def plan_for(case, **options):
    return tk.moe_plan(case.kind, case.x.dtype, solution="reference", **options)


def share_of(w, rank, size):
    tensors = {
        name: value.tensor_split(size)[rank] for name, value in vars(w).items() if name.startswith(("w13_", "w2_"))
    }
    return SimpleNamespace(**vars(w) | tensors | {"ep_rank": rank, "ep_size": size})


def arguments(case, w, rank=None):
    """All the tokens, or one rank's."""
    x, *routing = (t if t is None or rank is None else t.split(case.counts)[rank] for t in (case.x, *case.routing))
    return x, w, *routing


def run_rank(rank, folder, cases):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=4, rank=rank)
    groups, results = {4: None, 2: dist.new_subgroups(2)[0], 3: dist.new_group([0, 1, 2])}, {}
    for size, group in groups.items():
        for name, case in cases.items() if (size, rank) != (3, 3) else ():
            w = share_of(case.w, rank % size, size)
            partial = tk.moe_apply(plan_for(case, ep_size=size), *arguments(case, w)).float()
            dist.all_reduce(partial, group=group)
            results["reduce", size, name] = partial
            plan = plan_for(case, ep_size=size, a2a_backend="torch", process_group=group)
            tk.moe_process_weights(plan, w)
            for capacity in None, CAPACITY if any(case.counts) else 0:
                out = tk.moe_apply(plan, *arguments(case, w, rank), max_num_tokens_per_gpu=capacity)
                results["counted" if capacity is None else "fixed", size, name] = out

    case, events, exchange = cases["one_owner"], [], dist.all_to_all_single
    plan = plan_for(case, a2a_backend="torch", deepep_group=groups[2])
    run = functools.partial(tk.moe_apply, plan, *arguments(case, share_of(case.w, rank % 2, 2), rank))
    results["compiled"] = torch.compile(lambda: run(), fullgraph=True, backend="eager")() if rank == 0 else run()

    def logged(received, sent, *args, **options):
        events.append(len(sent))
        return exchange(received, sent, *args, **options)

    dist.all_to_all_single = logged
    for capacity in None, CAPACITY:
        run(max_num_tokens_per_gpu=capacity, overlap_fn=lambda: events.append("overlap"))
    results["events"] = events
    too_many = functools.partial(tk.moe_apply, plan, *arguments(case, share_of(case.w, rank % 2, 2)))
    wrong_rank = functools.partial(tk.moe_apply, plan, *arguments(case, share_of(case.w, rank, 4)))
    for name, mistake in ("too_many", too_many), ("wrong_rank", wrong_rank):
        with pytest.raises(ValueError) as caught:
            mistake(max_num_tokens_per_gpu=CAPACITY)
        results[name] = str(caught.value)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def cases(make_experts, make_tokens):
    def case(kind="unquant", dtype=torch.float32, counts=COUNTS, ids=None, **settings):
        w = make_experts(kind, dtype=dtype, bias=True, top_k=3, **settings)
        x, logits = make_tokens(w, sum(counts), dtype)
        if ids is None:
            return SimpleNamespace(kind=kind, w=w, x=x, routing=(logits,), counts=counts)
        x[3] = torch.nan
        weights = logits[:, :3].where((ids >= 0) & (ids < 8), torch.nan)
        return SimpleNamespace(kind=kind, w=w, x=x, routing=(None, weights, ids), counts=counts)

    config = {"routing_method_type": 2, "n_group": 4, "topk_group": 2, "correction_bias": torch.linspace(0, 0.2, 8)}
    ids = torch.randint(-1, 9, (sum(COUNTS), 3), generator=torch.Generator().manual_seed(0))
    ids[0], ids[1], ids[2, 0] = -1, 6, 2**32 + 1
    return {
        "softmax": case(hidden_size=35),  # rows of bytes that need padding
        "sigmoid": case("fp8", routing_config=config),
        "given": case(ids=ids),
        "one_owner": case(ids=torch.tensor([[0, 1, 0]], dtype=torch.int32).expand(sum(COUNTS), 3)),
        "bf16": case("mxfp4", torch.bfloat16),
        "no_tokens": case(counts=(0, 0, 0, 0)),
    }


@pytest.fixture(scope="module")
def ranks(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(cases, folder / "cases.pt")
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
    command = [sys.executable, __file__, folder]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mode", ["reduce", "counted", "fixed"])
def test_ranks_agree_with_one_rank(cases, ranks, mode, size, name):
    case = cases[name]
    whole = tk.moe_apply(plan_for(case), *arguments(case, case.w))
    tolerance = {"atol": 0.03, "rtol": 0.02} if name == "bf16" else {}
    for results, own in zip(ranks[: 3 if size == 3 else 4], whole.split(case.counts), strict=False):
        expected = whole.float() if mode == "reduce" else own
        assert_close(results[mode, size, name], expected, equal_nan=True, **tolerance)


def test_a_token_goes_once_to_a_rank_and_a_capacity_needs_no_counts(ranks):
    for rank, results in enumerate(ranks):
        served = 0 if rank % 2 else sum(COUNTS[rank : rank + 2])
        assert results["events"] == [2, COUNTS[rank], "overlap", served, 2 * CAPACITY, "overlap", 2 * CAPACITY]


def test_torch_compile_finds_the_process_group(ranks):
    for results in ranks:
        assert_close(results["compiled"], results["counted", 2, "one_owner"], atol=0, rtol=0, equal_nan=True)


def test_mistakes_are_caught_before_any_exchange(ranks):
    assert "x has 13 tokens, which is more than max_num_tokens_per_gpu=8" in ranks[3]["too_many"]
    assert "ep_rank=3 and ep_size=4, but this process is rank 1 of 2" in ranks[3]["wrong_rank"]


if __name__ == "__main__":
    import torch._dynamo  # once, instead of in every rank

    load_builtin_kernels()
    shared = Path(sys.argv[1])
    loaded = torch.load(shared / "cases.pt", weights_only=False)
    torch.multiprocessing.start_processes(run_rank, (shared, loaded), nprocs=4, start_method="fork")
