"""What a kernel has proved is kept, for its code, chip and versions. Without a GPU, the CPU plays an MI300X."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import attrs
import filelock
import pytest
import torch

from tokenspeed_kernel.cli import main
from tokenspeed_kernel.numerics.harness import first_use, remote
from tokenspeed_kernel.numerics.verify import record_kernel, verify_kernels
from tokenspeed_kernel.ops.gemm.formats import dense
from tokenspeed_kernel.platform import Platform, builtin_platform, current_platform
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import first_use as gate
from tokenspeed_kernel.selection import select_kernel, verification_record

BF16 = dense(torch.bfloat16)
SHAPES = [{"M": 3, "N": 16, "K": 32}]


class Machine:
    def __init__(self, folder, device, monkeypatch):
        self.folder, self.device, self.set = folder, device, monkeypatch.setenv
        self.record, self.plugin = folder / "cache" / "verified.json", folder / "moody_plugin.py"
        shutil.copy(Path(__file__).with_name("moody_plugin.py"), self.plugin)
        (folder / "moody.dist-info").mkdir()
        (folder / "moody.dist-info" / "entry_points.txt").write_text(
            "[tokenspeed_kernel.plugins]\nmoody = moody_plugin:register\n"
        )
        self.install("1.0")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "moody_plugin", raising=False)
        self.set("CALLS", str(folder / "calls"))
        self.set(verification_record.RECORD_FILE_ENV_VAR, str(self.record))

    def install(self, version):
        (self.folder / "moody.dist-info" / "METADATA").write_text(f"Name: moody\nVersion: {version}\n")

    def start(self):
        """Forget all that a new process would not know. Gives the moody kernel."""
        KernelRegistry.reset()
        verification_record._record_at.cache_clear()
        (self.folder / "calls").write_text("")
        load_builtin_kernels()
        discover_plugins()
        return KernelRegistry.get().get_by_name("moody")

    def select(self):
        """In a new process: the kernel that is selected, and the processes in which the moody one ran for that."""
        self.start()
        return select_kernel("gemm", "mm", BF16).name, self.callers()

    def callers(self):
        pids = set((self.folder / "calls").read_text().split())
        return sorted("here" if int(pid) == os.getpid() else "child" for pid in pids)

    def verify(self, **options):
        spec = self.start()
        results = verify_kernels([spec], shapes=SHAPES, device=self.device, **options)
        return results, record_kernel(spec, current_platform(), results)


@pytest.fixture
def machine(planting, device, tmp_path, monkeypatch):
    machine = Machine(tmp_path, device, monkeypatch)
    if device.type == "cpu":
        Platform.override(builtin_platform("mi300x"))
        monkeypatch.setattr(first_use, "real_device", lambda platform, named: device)
        monkeypatch.setattr(first_use, "_MOST_BYTES", 1 << 18)
    yield machine
    Platform.reset()


def test_a_kernel_proves_itself_once_for_its_code_chip_and_versions(machine, monkeypatch, caplog):
    assert [machine.select(), machine.select()] == [("moody", ["here"]), ("moody", [])]
    real = current_platform()
    changes = [
        lambda: machine.install("1.1"),
        lambda: machine.set("FEATURES", "bias"),
        lambda: machine.plugin.write_text(machine.plugin.read_text() + "# edited\n"),
        lambda: monkeypatch.setattr(verification_record, "library_versions", lambda: {"torch": "99"}),
        lambda: Platform.override(attrs.evolve(real, arch_version=attrs.evolve(real.arch_version, minor=9))),
    ]
    for change in changes:
        change()
        assert [machine.select(), machine.select()] == [("moody", ["here"]), ("moody", [])]
    assert not caplog.text


def test_a_failure_is_kept_and_costs_each_process_one_warning(machine, caplog):
    machine.set("MOOD", "wrong")
    assert [machine.select(), machine.select()] == [("steady", ["here"]), ("steady", [])]
    assert ["outside their bound" in each and "verify moody --record" in each for each in caplog.messages] == [True] * 2
    machine.set("MOOD", "")
    machine.verify()
    assert machine.select() == ("moody", [])


def test_what_may_be_the_machines_fault_is_not_kept(machine):
    machine.set("MOOD", "no compiler")
    assert machine.select() == ("steady", ["here"]) and machine.verify()[1] == []
    machine.set("MOOD", "")
    assert machine.select() == ("moody", ["here"])


def test_a_kernel_that_hangs_does_so_in_a_child_and_only_once(machine, monkeypatch, caplog):
    machine.set("MOOD", "hanging"), machine.set("TAGS", "may_hang")
    monkeypatch.setattr(remote, "TIME_LIMIT", 5)
    assert machine.select() == ("steady", ["child"])
    (pid,) = set((machine.folder / "calls").read_text().split())
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    (warning,) = caplog.messages
    assert "no answer within 5 s" in warning and machine.select() == ("steady", [])


def test_a_kernel_that_may_hang_never_runs_unchecked(machine, monkeypatch, caplog):
    machine.set("TAGS", "may_hang")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(machine.folder / "absent"))
        assert machine.select() == ("steady", []) and "cannot be checked" in caplog.text
    monkeypatch.setattr(gate, "_checker", lambda: None)
    monkeypatch.setattr(gate, "_real_targets", lambda: {Platform.get().target})
    name, callers = machine.select()
    is_recorded = machine.device.type == "cuda" and name == "hopper_mm_splitk"  # by the shipped record
    assert (name == "torch_blas_mm" or is_recorded) and not callers and "tskernel-numerics" in caplog.text
    assert "moody" not in {entry["kernel"] for entry in json.loads(machine.record.read_text())["verifications"]}


def test_during_graph_capture_a_child_makes_the_check(machine, monkeypatch):
    machine.start()
    if machine.device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")
            name = select_kernel("gemm", "mm", BF16).name
    else:
        monkeypatch.setattr(first_use, "is_capturing", lambda: True)
        name = select_kernel("gemm", "mm", BF16).name
    assert (name, machine.callers()) == ("moody", ["child"])
    assert machine.select() == ("moody", [])


def test_a_rank_waits_for_the_one_that_is_checking(machine, monkeypatch):
    machine.select()
    outcome, waiting = machine.record.read_bytes(), threading.Event()
    machine.record.unlink()
    (lock,) = (filelock.FileLock(path, thread_local=False) for path in Path(f"{machine.record}.locks").iterdir())
    lock.acquire()

    def other_rank():
        waiting.wait(60)
        machine.record.write_bytes(outcome)
        lock.release()

    turn = first_use.turn_to_check
    monkeypatch.setattr(first_use, "turn_to_check", lambda spec: waiting.set() or turn(spec))
    threading.Thread(target=other_rank).start()
    assert machine.select() == ("moody", []) and waiting.is_set()


def test_a_crash_in_a_child_is_a_failure_of_that_case(machine):
    machine.set("MOOD", "crashing")
    (result,), (entry,) = machine.verify(processes=2)
    assert (result.status, entry.outcome, machine.callers()) == ("error", "failed", ["child"])
    assert "status -6" in entry.reason and machine.select() == ("steady", [])


def test_the_users_failure_outranks_a_shipped_pass(machine, monkeypatch, capsys):
    _, (entry,) = machine.verify()
    assert (entry.outcome, entry.signature, entry.versions["moody"]) == ("passed", "", "1.0")
    machine.record.unlink()
    monkeypatch.setattr(verification_record, "_shipped", lambda: {entry.key: entry})

    def listed():
        machine.start()
        assert main(["list", "moody"]) == 0
        return " ".join(capsys.readouterr().out.split())

    assert machine.select() == ("moody", []) and "yes ran bf16" in listed() and "Record: passed on" in listed()
    machine.install("2.0")
    assert "other-setup" in listed()
    machine.install("1.0"), machine.set("MOOD", "wrong")
    machine.verify()
    assert machine.select() == ("steady", []) and "yes failed" in listed()


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"version": 1, "verifications": [{"kernel": "moody"}]}'])
def test_a_record_that_cannot_be_read_is_left_alone(machine, caplog, text):
    machine.record.parent.mkdir()
    machine.record.write_text(text)
    assert machine.select() == ("moody", ["here"]) and machine.record.read_text() == text
    (warning,) = caplog.messages
    assert str(machine.record) in warning
    with pytest.raises(ValueError, match="The record"):
        machine.verify()


def test_without_a_place_for_the_record_each_process_checks(machine, caplog):
    machine.set(verification_record.RECORD_FILE_ENV_VAR, os.path.join(os.devnull, "verified.json"))
    assert [machine.select(), machine.select()] == [("moody", ["here"])] * 2
    assert ["cannot be written" in each for each in caplog.messages] == [True] * 2


def test_only_a_whole_run_on_a_gpu_is_recorded(planting, capsys):
    assert main(["verify", "triton_mm", "--record", "--format", "bf16"]) == 2
    assert main(["verify", "triton_mm", "--record", "--platform", "cpu"]) == 2
    assert main(["verify", "triton_mm", "--jobs", "0"]) == 2
    errors = capsys.readouterr().err
    assert "takes no --format" in errors and "needs a GPU" in errors and "at least 1" in errors


def test_a_failure_on_one_kind_of_call_holds_for_the_others_in_a_later_process(machine):
    machine.set("MOOD", "wrong")
    machine.start()
    assert select_kernel("gemm", "mm", BF16, traits={"m_class": "tiny"}).name == "steady"
    machine.set("MOOD", "")
    machine.start()
    assert select_kernel("gemm", "mm", BF16, traits={"m_class": "large", "has_alpha": True}).name == "steady"
