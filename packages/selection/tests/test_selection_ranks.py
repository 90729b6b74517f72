"""Two gloo ranks with opposite timings, one with a warm store, end up with the same choices.

Imports are slow, so one fresh process runs this file as a script and forks the ranks.
"""

import json
import multiprocessing
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from tokenspeed_kernel import selection
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import ShapeClass, Trial, ranks
from tokenspeed_kernel.signature import dense_tensor_format, format_signature

dist = pytest.importorskip("torch.distributed")
SIGNATURE = format_signature(x=dense_tensor_format("bfloat16"))
BOTH, WARM, LATE, FAULTY, NEW = (ShapeClass(sizes={"N": 100**power}) for power in range(5))


def run_rank(rank, folder):
    class Opposite:
        def measure(self, request):
            trials = [Trial("a", time_us=2.0 - rank), Trial("b", time_us=1.0 + rank)]
            if rank == 1 and request.shape == FAULTY:
                trials[1] = Trial("b", status="failed", reason="it raised on this card")
            selection.record_measurement(request, trials)

    def choices(*shapes):
        return [selection.select_kernel("toy", "op", SIGNATURE, shape=shape).name for shape in shapes]

    path = selection.load_tuning_file(folder / f"tuning{rank}.json")
    selection.set_selection_policy(selection.SelectionPolicy("autotune"))
    selection.set_tuner(Opposite())
    if rank == 0:
        choices(WARM)
        selection.load_tuning_file(path)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank)
    before = choices(BOTH, FAULTY, *[LATE] * rank)
    selection.agree_on_tuning()
    path.write_text("")
    (folder / f"choices{rank}.json").write_text(json.dumps([before, choices(BOTH, WARM, LATE, FAULTY, NEW)]))


@pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo and fork")
def test_ranks_that_tuned_differently_agree(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=300)
    (first, agreed), (second, also) = (json.loads((tmp_path / f"choices{rank}.json").read_text()) for rank in (0, 1))
    assert (first, second) == (["b", "b"], ["a", "a", "a"])
    assert agreed == also == ["b", "b", "a", "a", "a"]


def test_a_failure_is_offered_to_the_others_though_a_rival_has_changed(add, why, tuning_file):
    add("wrong", 15)
    add("rival")
    failure = Trial("wrong", status="failed", reason="off by one")
    selection.record_measurement(selection.tuning_request(why(shape=BOTH)), [failure, Trial("rival", time_us=1.0)])
    registry = KernelRegistry.get()

    def offered_after_changing(name):
        with pytest.warns(UserWarning, match="replaces"):
            registry.register(registry.get_by_name(name), len)
        return [each.trials for each in ranks._current_measurements()]

    assert offered_after_changing("rival") == [(failure,)]
    assert offered_after_changing("wrong") == []


def test_without_a_group_agreeing_only_freezes():
    selection.agree_on_tuning()
    assert selection.autotune_frozen()


if __name__ == "__main__":
    load_builtin_kernels()
    for name in "ab":
        register_kernel("toy", "op", name=name, solution=name, signatures=SIGNATURE)(print)
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(r, Path(sys.argv[1]))) for r in (0, 1)]
    for process in ranks:
        process.start()
    sys.exit(any(process.join() or process.exitcode for process in ranks))
