"""Whole processes: the environment's switches, several workers, and the real Proton."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tokenspeed_kernel.profiling import environment, read_shapes

PRELUDE = """
import os, sys
from tokenspeed_kernel.profiling import *
bootstrap_profiling_from_env()

def call(M):
    ShapeCapture.get().record("gemm", "mm", "k", "bf16", {"M": M})
"""

# Proton's GPU backends cannot start without a GPU. Its instrumentation backend can, and keeps scopes alike.
# Nor can it load the kernels that, since Triton 3.7, record metrics in a CUDA graph.
REAL_PROTON = """
os.environ.pop("TRITON_INTERPRET", None)
import torch, triton.profiler as proton
if torch.cuda.is_available():
    torch.ones(1, device="cuda")
else:
    from triton._C.libproton import proton as libproton
    proton.flags.flags.profiling_on = True
    sys.modules["triton.profiler.scope"].set_metric_kernels = lambda: None
    proton.start = lambda output, data, **_: libproton.start(output, "shadow", data, "instrumentation", "cuda")
"""


@pytest.fixture
def spawn(tmp_path):
    def start(code, **settings):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        env |= {f"TOKENSPEED_KERNEL_{name}": value for name, value in settings.items()}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes)

    return start


def finish(process):
    out, err = process.communicate()
    assert process.returncode == 0 and "Traceback" not in err, err
    return out.strip(), err


def captured(folder):
    return sorted([shape.shape_params["M"] for shape in read_shapes(path)] for path in folder.glob("*.json"))


def frames(path):
    """Every node of a Hatchet tree, by name."""
    pending, found = [json.loads(path.read_text())[0]], {}
    while pending:
        node = pending.pop()
        found[node["frame"]["name"]] = node
        pending += node["children"]
    return found


def dtype_metric(dtype, calls):
    """A Proton that takes no text counts the calls instead."""
    import triton.profiler as proton

    return {f"dtype={dtype}": calls} if hasattr(proton, "metric") else {"dtype": dtype}


@pytest.mark.parametrize(("value", "on"), [("", False), ("0", False), (" Yes ", True)])
def test_importing_loads_neither_torch_nor_triton_and_writes_nothing(spawn, tmp_path, value, on):
    code = "print(instrumentation.active, ProfilingState.get().active, {'torch', 'triton'} & set(sys.modules))"
    assert finish(spawn(code, PROFILE=value)) == (f"{on} False set()", "")
    assert not os.listdir(tmp_path)


def test_an_unrecognised_switch_value_is_reported(spawn):
    out, err = finish(spawn("print(instrumentation.active)", CAPTURE_SHAPES="shapes.json"))
    assert out == "False" and "set it to 1" in err


def test_bootstrapping_installs_two_exit_handlers_once(monkeypatch):
    handlers = []
    monkeypatch.setattr(environment, "_bootstrapped", False)
    monkeypatch.setattr(environment.atexit, "register", handlers.append)
    environment.bootstrap_profiling_from_env()
    environment.bootstrap_profiling_from_env()
    assert len(handlers) == 2


def test_processes_never_overwrite_each_others_capture(spawn, tmp_path):
    together = [spawn(f"call({M})", CAPTURE_SHAPES="1") for M in range(3)]
    errors = [finish(process)[1] for process in together]
    errors.append(finish(spawn("call(3)", CAPTURE_SHAPES="1"))[1])
    assert captured(tmp_path) == [[0], [1], [2], [3]]
    assert sum("another process's output" in error for error in errors) == 3


def test_a_forked_worker_writes_its_own_calls_only(spawn, tmp_path):
    code = """
        import multiprocessing
        call(1)
        worker = multiprocessing.get_context("fork").Process(target=call, args=(2,))
        worker.start()
        worker.join()
    """
    assert finish(spawn(code, CAPTURE_SHAPES="on", CAPTURE_SHAPES_OUTPUT="{pid}.json")) == ("", "")
    assert captured(tmp_path) == [[1], [2]]


def test_a_bad_setting_warns_and_lets_the_op_run(spawn):
    code = """
        for _ in range(2):
            with kernel_scope("f", "m", None):
                print(instrumentation.active)
    """
    out, err = finish(spawn(code, PROFILE="1", PROFILE_DATA="flat"))
    assert out.split() == ["False", "False"] and "must be 'tree' or 'trace'" in err


def test_the_real_proton_accepts_any_metrics_and_a_restart_inside_a_scope(spawn, tmp_path):
    pytest.importorskip("triton")
    code = """
        for window in (-1, 127, 0.5, None, "all", float("nan"), (1, 2)):
            with kernel_scope("attention", "decode", torch.float16, kernel_name="k", window=window, M=2):
                pass
        with kernel_scope("f", "m", None):
            print(stop_profiling().name)
            start_profiling(ProfilingConfig("second"))
        with kernel_scope("left", "open", None):
            pass
    """
    out, _ = finish(spawn(REAL_PROTON + textwrap.dedent(code), PROFILE="1", PROFILE_OUTPUT="new/first"))
    assert out == "first.hatchet"
    metrics = frames(tmp_path / "new" / out)["attention.decode[k]"]["metrics"]
    assert metrics.items() >= {"M": 14, "window": 126.5, **dtype_metric("torch.float16", 7)}.items()
    assert "left.open" in frames(tmp_path / "second.hatchet")


def test_mm_is_captured_and_scoped(spawn, tmp_path):
    pytest.importorskip("triton")
    code = "import tokenspeed_kernel; tokenspeed_kernel.mm(torch.ones(2, 16), torch.ones(8, 16))"
    finish(spawn(REAL_PROTON + code, CAPTURE_SHAPES="1", PROFILE="1"))
    (shape,) = read_shapes(tmp_path / "shapes.json")
    assert (shape.family, shape.mode, shape.dtype) == ("gemm", "mm", "torch.float32")
    assert shape.shape_params.items() >= {"M": 2, "N": 8, "K": 16}.items()
    assert frames(tmp_path / "profile.hatchet")[f"gemm.mm[{shape.kernel_name}]"]["metrics"]["K"] == 16


@pytest.mark.gpu
def test_mm_is_profiled_with_its_gpu_time(spawn, tmp_path):
    code = """
        import torch, tokenspeed_kernel
        mm = tokenspeed_kernel.mm
        assert not torch.cuda.is_initialized()
        A, B = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (128, 256))
        for _ in range(3):
            mm(A, B)
        torch.cuda.synchronize()
    """
    finish(spawn(code, PROFILE="1"))
    (scope,) = [node for name, node in frames(tmp_path / "profile.hatchet").items() if name.startswith("gemm.mm[")]
    assert scope["metrics"].items() >= {"M": 3 * 128, **dtype_metric("torch.bfloat16", 3)}.items()
    assert any(kernel["metrics"].get("time (ns)", 0) > 0 for kernel in scope["children"]), scope


@pytest.mark.gpu
def test_an_op_can_be_captured_in_a_graph_while_profiling(spawn, tmp_path):
    code = """
        import torch, tokenspeed_kernel
        x, weight = torch.randn(4, 512, device="cuda"), torch.randn(512, device="cuda")
        eager = tokenspeed_kernel.rmsnorm(x, weight, 1e-5, solution="triton")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = tokenspeed_kernel.rmsnorm(x, weight, 1e-5, solution="triton")
        graph.replay()
        assert torch.equal(replayed, eager)
    """
    finish(spawn(code, PROFILE="1"))
    assert any(".rmsnorm[" in name for name in frames(tmp_path / "profile.hatchet"))
