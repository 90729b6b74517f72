"""The tuning file and the record, between two users."""

import codecs
import contextlib
import os
import tempfile
from pathlib import Path

import filelock
import pytest

from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection import (
    Measurement,
    ShapeClass,
    Trial,
    TuningFile,
    TuningFileError,
    store,
    verification_record,
)
from tokenspeed_kernel.selection.verification_record import Verification, turn_to_check

pytestmark = pytest.mark.skipif(not hasattr(os, "setresuid") or os.getuid() != 0, reason="only root can play two users")
ALICE, BOB, TEAM = 61001, 61002, 61000


@contextlib.contextmanager
def acting_as(user):
    groups, gid, umask = os.getgroups(), os.getgid(), os.umask(0o022)
    os.setgroups([TEAM]), os.setresgid(user, user, gid), os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0), os.setresgid(gid, gid, gid), os.setgroups(groups), os.umask(umask)


@pytest.fixture
def folder():
    """The team's. Other users cannot reach `tmp_path`, or perhaps the modules that a first lock imports."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, 0, TEAM), os.chmod(name, 0o775)
        codecs.lookup("ascii")
        tune(Path(name, "root.json"), 0)
        yield Path(name)


def tune(path, user):
    about = {"op": "gemm.mm", "signature": "any", "device": "any", "libraries": {}}
    with acting_as(user):
        TuningFile(path).add([Measurement(shape=ShapeClass(), trials=(Trial(str(user), time_us=1.0),), **about)])
    (measurement,) = TuningFile(path).read().values()
    return set(map(int, measurement.kernels))


@pytest.mark.parametrize("mode", [0o775, 0o2775, 0o777], ids=oct)
def test_those_who_may_write_the_folder_share_its_files(folder, monkeypatch, mode):
    folder.chmod(mode)
    record = folder / "other" / "verified.json"
    monkeypatch.setenv(verification_record.RECORD_FILE_ENV_VAR, str(record))
    for user in ALICE, BOB, ALICE:
        kernels = tune(folder / "new" / "tuning.json", user)
        with acting_as(user), turn_to_check(KernelSpec("shared", "gemm", "mm")):
            entry = Verification(kernel=str(user), source="", chip="", versions={}, outcome="passed")
            verification_record.current_record_file().add([entry])
        with acting_as(user), turn_to_check(KernelSpec(str(user), "gemm", "mm")):
            pass
    assert kernels == {ALICE, BOB} and len(verification_record.RecordFile(record).read()) == 2
    assert len(os.listdir(f"{record}.locks")) == 3


def test_a_lock_file_that_only_its_maker_may_write_still_locks(folder, monkeypatch):
    tune(path := folder / "tuning.json", ALICE)
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.1)
    with filelock.FileLock(f"{path}.lock", mode=0o644):
        os.chmod(f"{path}.lock", 0o644)
        with pytest.raises(TuningFileError, match="another process holds"):
            tune(path, BOB)
    assert tune(path, BOB) == {ALICE, BOB}


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=oct)
def test_a_private_or_sticky_folder_opens_nothing_and_root_leaves_a_file_to_its_owner(folder, mode):
    os.chown(folder, ALICE, TEAM), folder.chmod(mode)
    for user in ALICE, 0, ALICE:
        tune(folder / "tuning.json", user)
    assert {path.stat().st_mode & 0o777 for path in folder.glob("tuning*")} == {0o644}
    with pytest.raises(TuningFileError, match="chmod"):
        tune(folder / "tuning.json", BOB)
