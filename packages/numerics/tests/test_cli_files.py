"""The commands on files that are of another kind, huge, or full of terminal escapes."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tokenspeed_kernel.benchmark.result import export_results
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.integrations.transformers import name_patterns
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.report import write_report
from tokenspeed_kernel.selection import current_tuning_file, files, load_tuning_file

RELEASED = Path(__file__).parents[3] / "tests/released"
CASE = "gemm.mm --format bf16 --shape M=4,N=32,K=64 --platform cpu"
READERS = {
    "config.json": "bench --model config.json",
    "results.json": "report results.json",
    "shapes.json": "tune --shapes-file shapes.json",
    "tuning.json": f"tune {CASE}",
}
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e\ud800"


@pytest.fixture
def tskernel(tmp_path, monkeypatch, capfd):
    """Runs in a folder with a file of each kind. Gives the exit status and all that was printed."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", str(tmp_path / "tuning.json"))
    Path("config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 200}')
    yield lambda line: (main(line.split()), "".join(capfd.readouterr()))
    KernelRegistry.reset()


@pytest.fixture
def capped():
    """Leaves the process 1 GB more address space than it has."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on address space")
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 10**9, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def test_an_output_replaces_only_its_own_kind(tskernel):
    Path("notes.py").write_text("x = 1\n")
    Path("mine.html").write_text('<!DOCTYPE html>\n<html lang="en">\n<p>mine')
    for _ in range(2):
        write_report([], "page.html")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for name in "tuning.json", "shapes.json", "config.json", "notes.py", "page.html":
        status, text = tskernel(f"bench {CASE} --export {name}")
        assert status == 2 and "is not a results file" in text
    for name in "notes.py", "mine.html", "overrides.yaml":
        status, text = tskernel(f"report results.json -o {name}")
        assert status == 2 and "is not a report" in text
    for write in export_results, write_report:
        with pytest.raises(ValueError, match="give another path"):
            write([], "notes.py")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    export_results([], "results.json")


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused(tskernel, capped, name):
    with open(name, "r+b") as file:
        file.truncate(3 * 10**9)
    status, text = tskernel(READERS[name])
    assert status == 2 and "limit of 128 MB" in text
    Path(name).write_bytes(b"[" + b"[]," * files.MOST_VALUES + b"[]]")
    status, text = tskernel(READERS[name])
    assert status == 2 and "limit of 10,000,000 values" in text
    Path(name).unlink()


def test_a_stream_without_end_is_refused(tskernel, capped):
    status, text = tskernel("report /dev/zero")
    assert status == 2 and "limit of 128 MB" in text


@pytest.mark.parametrize(
    ("name", "old", "new", "command"),
    [
        ("config.json", "200", 10**12, None),
        ("config.json", "200", "1e12", "warmup --model config.json"),
        ("config.json", "200", 10**400, None),
        ("tuning.json", "85.58", 10**400, None),
        ("results.json", "48.586", 10**400, None),
        ("results.json", '"M": 4', f'"M": {10**12}', "bench --compare results.json"),
        ("shapes.json", '"M": 4', f'"M": {10**12}', None),
        ("shapes.json", '"batch": 1', f'"batch": {10**9}', None),
    ],
    ids=range(8),
)
def test_a_huge_number_is_refused(tskernel, capped, name, old, new, command):
    edit(name, old, str(new))
    status, text = tskernel(command or READERS[name])
    assert status == 2 and "limit" in text


def test_a_model_that_is_within_the_limits_but_not_the_memory_is_refused(tskernel, capped):
    edit("config.json", "200", '200, "hidden_size": 65536')
    status, text = tskernel("warmup --model config.json --platform cpu")
    assert status == 2 and "does not fit" in text


def test_a_pattern_that_never_ends_is_refused(tskernel, capped, monkeypatch):
    monkeypatch.setattr(name_patterns, "MOST_SECONDS", 0.3)
    edit("config.json", "200", '200, "quantization_config": {"quant_method": "fp8", "ignore": ["re:(.*.*)*X"]}')
    status, text = tskernel(READERS["config.json"])
    assert status == 2 and "limit of 0.3 s" in text


def assert_plain(text):
    assert "\\x1b]0;title" in text and not set(text) & {each for each in ESCAPES if not each.isprintable()}


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("name", "old", "new", "command"),
    [
        ("config.json", '"model_type": "llama"', '"architectures": [{}]', READERS["config.json"]),
        ("shapes.json", '"gemm"', "{}", "bench activation --shapes-file shapes.json --platform cpu"),
        ("results.json", '"CPU (AMD EPYC)"', "{}", "bench --compare results.json"),
        ("tuning.json", '"time_us": 85.58', '"status": {}', READERS["tuning.json"]),
    ],
    ids=range(4),
)
def test_text_from_a_file_stays_text(tskernel, name, old, new, command):
    edit(name, old, new.format(json.dumps(ESCAPES)))
    assert_plain(tskernel(command)[1])


def test_so_does_a_reason_in_the_tuning_file(tskernel, caplog):
    assert tskernel(f"tune {CASE} --force")[0] == 0
    text = current_tuning_file().read_text()
    failed = json.dumps({"kernel": "torch_mm_by_row", "status": "failed", "reason": ESCAPES})
    current_tuning_file().write_text(re.sub(r'\{"kernel": "torch_mm_by_row".*?\}', lambda _: failed, text))
    load_tuning_file()
    assert_plain(tskernel(f"explain {CASE}")[1])
    assert_plain(tskernel(f"explain {CASE} --verbose")[1])
    assert_plain(caplog.messages[0])
