"""overrides.yaml as people type it: it works, or it warns once with file and line."""

import contextlib
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection import (
    NoKernelFoundError,
    OverridesFileError,
    _get_config_override,
    clear_config_overrides,
    load_config_overrides,
)
from tokenspeed_kernel.selection import overrides as overrides_module

PLAIN = "overrides:\n  gemm.mm:\n    name: low\n"


@pytest.fixture(autouse=True)
def kernels(reset_selection, add):
    add("high", 15)
    add("low", tags={"latency"})


ACCEPTED = {
    "plain": PLAIN,
    **{codec: f"\ufeff{PLAIN}".encode(codec) for codec in ("utf-8", "utf-16-le", "utf-16-be")},
    "accents in a comment": "gemm.mm: low  # d\u00e9ploiement \u2014 \u201cpinned\u201d",
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "case": "Overrides:\n  GEMM.MM:\n    Name: Low\n",
    "objective case": "gemm.mm: {objective: LATENCY}",
    "punctuation": "gemm.mm:\n  solution: low,\n  objective: latency.",
    "no section": "gemm.mm: low",
    "not indented": "overrides:\ngemm.mm: low",
    "kernel key": "gemm.mm: {kernel: low}",
    "json": '{\n  "overrides": {"gemm.mm": {"solution":"low"}}\n}',
    "list": "overrides:\n  - norm.rms: x\n  - gemm.mm: low",
    "list with op": "overrides:\n  - op: gemm.mm\n    name: low",
    "list with family": "- family: gemm\n  mode: mm\n  solution: low",
    "list of fields": "gemm.mm:\n  - solution: low\n  - objective: latency",
    "nested": "overrides:\n  gemm:\n    mm: low",
    "nested with fields": "gemm: {mm: {name: low}}",
    "documents": "---\nnorm.rms: x\n---\n---\ngemm.mm: low\n...\n",
    "merge": "base: &base {name: high, objective: debug}\noverrides:\n  gemm.mm: {<<: *base, name: low}",
    "alias": "norm.rms: &same low\ngemm.mm: *same",
}


@pytest.mark.parametrize("content", ACCEPTED.values(), ids=ACCEPTED)
def test_what_has_one_meaning_is_accepted(content, load, select):
    load(content, strict=True)
    assert select().name == "low"


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "overrides:\n", "overrides: {}", "---\n"])
def test_a_file_without_entries_lifts_the_overrides(content, load, select, warned):
    load(PLAIN)
    load(content)
    assert (select().name, warned()) == ("high", [])


REPORTED = [
    ("gemm.mm: high\ngemm.mm: low", 2, "is repeated", "low"),
    ("gemm.mm: high\n---\nGemm:\n  mm: low", 4, "overrides.yaml:1", "low"),
    ("gemm.mm:\n  name: high\n  kernel: low", 3, "name is repeated", "low"),
    ("gemm.mm:\n  solutoin: low", 2, "Did you mean 'solution'", "high"),
    ("gemm.mm:\n  name: low\n  objective: latncy", 3, "Did you mean 'latency'", "low"),
    ("overides:\n  gemm.mm: low", 1, "Did you mean 'overrides'", "high"),
    ("overrides:\n  gemm_mm: low", 2, "not an operator", "high"),
    ("overrides:\n  gemm.: low", 2, "not an operator", "high"),
    ("overrides:\n  gemm.mmm: low", 2, "Did you mean 'gemm.mm'", "high"),
    ("overrides:\n  gemm.mm:low", 2, "space after the colon", "high"),
    ("gemm.mm:\n  name:low", 2, "not a name", "high"),
    ("gemm.mm:\n  name = low", 2, "not a name", "high"),
    ("gemm.mm: low\nobjective: latency", 2, "belongs to no operator", "low"),
    ("gemm.mm:\n  name: low\n  norm.rms: x", 3, "Indent it", "low"),
    ("\ngemm.mm:", 2, "sets nothing", "high"),
    ("gemm.mm: [low, high]", 1, "not a list", "high"),
    ("gemm.mm:\n  name: {a: b}", 2, "takes one value", "high"),
    ("- family: gemm\n  name: low", 1, "name its operator", "high"),
    ("[a, b]: low", 1, "a key that is a list", "high"),
    (f"{PLAIN}logging: {{level: info}}", 4, "outside 'overrides'", "low"),
    ('a.b: c\ngemm.mm: "low\n\n\n', 2, "not valid YAML", "high"),
    ("gemm.mm: low\n  name: x", 2, "not valid YAML", "high"),
    ("gemm.mm: *missing", 1, "undefined alias", "high"),
    ("\ngemm.mm: \x07", 2, "control character", "high"),
    ("gemm.mm: &loop [*loop]", 1, "refers to itself", "high"),
]


@pytest.mark.parametrize(("content", "line", "message", "winner"), REPORTED)
def test_the_rest_warns_once_with_file_and_line(content, line, message, winner, load, select, warned):
    path = load(content)
    assert {select(traits={"m": size}).name for size in range(3)} == {winner}
    (warning,) = warned()
    assert warning.startswith(f"{path}:{line}: ") and message in warning and "\n" not in warning


@pytest.mark.parametrize(("content", "line"), [case[:2] for case in REPORTED])
def test_strict_mode_raises_and_changes_nothing(content, line, load, select):
    load("gemm.mm: {solution: low}")
    before = select()
    with pytest.raises(OverridesFileError, match=f"overrides.yaml:{line}: "):
        load(content, strict=True)
    assert select() is before


NOT_YAML = {
    **{codec: (PLAIN.encode(codec), 1, "save it as UTF-8") for codec in ("utf-16-le", "utf-16-be", "utf-32")},
    "windows code page": ("gemm.mm: low\n# d\u00e9ploiement".encode("cp1252"), 2, "not valid UTF-8"),
    "tabs": ("overrides:\n\tgemm.mm:\n\t\tname:\tlow\t# pinned\n", 2, "tabs with spaces"),
    "a tab among spaces": ("overrides:\n    gemm.mm:\n\tname: low\n", 3, "tabs with spaces"),
    "json with tabs": ('{\n\t"overrides": {"gemm.mm": "low"}\n}', 2, "tabs with spaces"),
    "smart quotes": ("\ngemm.mm: \u201clow\u201d", 2, "U+201C (left double quotation mark)"),
    "smart quotes on a key": ("\u2018gemm.mm\u2019: low", 1, "U+2018"),
    "no-break spaces": (PLAIN.replace(" ", "\u00a0"), 3, "no-break space"),
    "no-break space after a key": (PLAIN.replace("mm:", "mm:\u00a0"), 2, "no-break space"),
    "zero-width space": ("gemm.mm: low\u200b", 1, "zero width space"),
    "full width": ("gemm.mm\uff1a\uff4c\uff4f\uff57", 1, "fullwidth colon"),
    "full-width name": ("gemm.mm: \uff4c\uff4f\uff57", 1, "fullwidth latin"),
    "code fence": (f"```yaml\n{PLAIN}```\n", 1, "'`'"),
}


@pytest.mark.parametrize(("content", "line", "cause"), NOT_YAML.values(), ids=NOT_YAML)
def test_other_encodings_and_lookalikes_are_refused_with_line_and_cause(content, line, cause, load, select, warned):
    load(PLAIN)
    path = load(content)
    assert select().name == "low"
    (warning,) = warned()
    assert warning.startswith(f"{path}:{line}: ") and cause in warning and "stay in force" in warning


def _doubling(opening, closing):
    lines = [f"a{i}: &a{i} {opening}*a{i - 1}, *a{i - 1}{closing}" for i in range(1, 60)]
    return "\n".join(["a0: &a0 {x: y}", *lines])


REFUSED = {
    "large": (PLAIN + "#" * 1_000_000, "1 MB"),
    "tabs": ("\t" * 900_000, "tabs with spaces"),
    "runaway aliases": (_doubling("[", "]"), "aliases"),
    "runaway merges": (_doubling("{<<: [", "]}"), "aliases|nested"),
    "alias chain": ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000)), "nested"),
    "brackets": ("[" * 500_000, "nested"),
    "dashes": ("- " * 400_000, "nested"),
    "documents": ("---\n" * 200_000, "more than"),
    "half of utf-16": (PLAIN.encode("utf-16")[:-1], "UTF-16"),
    "bad escape": ('gemm.mm: "\\UFFFFFFFF"', "not valid YAML"),
    "broken": ("gemm.mm: [", "not valid YAML"),
    "unrelated": ("title: notes", "not an operator"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_an_unusable_file_leaves_the_last_good_set(content, message, load, select, warned):
    load(PLAIN)
    load(content)
    assert select().name == "low"
    (warning,) = warned()
    assert any(part in warning for part in message.split("|")) and "stay in force" in warning


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "does not exist"), ("", "is a directory"), ("file/x", "cannot be read"), ("pipe", "is a pipe")],
)
def test_an_unreadable_path_warns(name, message, tmp_path, warned):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    load_config_overrides(tmp_path / name)
    (warning,) = warned()
    assert warning.startswith(str(tmp_path / name)) and message in warning


def test_many_problems_are_abridged(load, warned):
    load("".join(f"key{index}: x\n" for index in range(500)))
    assert len(warned()) < 25 and any("480 more problems" in warning for warning in warned())


def test_an_unknown_kernel_is_traced_to_its_line(load, select):
    load("\ngemm.mm: lwo")
    with pytest.raises(NoKernelFoundError, match=r"Override 'lwo' not found.*overrides\.yaml:2"):
        select()


TOKENS = ["overrides", "gemm.mm", "gemm", "name", "op", "objective", "low", "<<", "&a ", "*a", "!!set ", "~", "---"]
TOKENS += [": ", ":", "- ", "? ", "\n", "\n  ", "\n\t", " ", "[", "]", "{", "}", ",", '"', "#", "|", "!!null ", "%"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=st.lists(st.sampled_from(TOKENS), max_size=20).map("".join) | st.binary(max_size=20))
def test_strict_mode_refuses_exactly_what_otherwise_warns(content, load, warned, caplog):
    clear_config_overrides()
    caplog.clear()
    path = load(content)
    assert all(warning.startswith(str(path)) for warning in warned())
    with pytest.raises(OverridesFileError) if warned() else contextlib.nullcontext():
        load(content, strict=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A process that has read no file yet. Returns the default path."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(overrides_module, "_config", None)
    folder = tmp_path / ".config" / "tokenspeed-kernel"
    folder.mkdir(parents=True)
    return folder / "overrides.yaml"


def test_the_default_file_is_read_at_the_first_selection_only(home, select):
    home.write_text(PLAIN)
    assert select().name == "low"
    clear_config_overrides()
    assert select().name == "high"


def test_a_missing_default_file_is_silent_unless_it_is_misnamed(home, select, warned):
    assert (select().name, warned()) == ("high", [])
    home.with_suffix(".yml").write_text(PLAIN)
    load_config_overrides()
    assert "rename it to overrides.yaml" in warned()[0]


@pytest.mark.parametrize("path", ["~/o.yaml", "$HOME/o.yaml "])
def test_the_path_is_expanded(home, tmp_path, monkeypatch, path):
    (tmp_path / "o.yaml").write_text(PLAIN)
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDES_FILE", path)
    assert _get_config_override("gemm", "mm").name == "low"


def test_strict_mode_from_the_environment_raises_until_the_file_is_mended(home, select, monkeypatch):
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDES_STRICT", "1")
    home.write_text("gemm.mm: {nme: low}")
    for _ in range(2):
        with pytest.raises(OverridesFileError, match="nme"):
            select()
    home.write_text(PLAIN)
    assert select().name == "low"


def test_a_misspelt_operator_is_reported_once_the_kernels_arrive(load, add, select, why, warned):
    KernelRegistry.reset()
    path = load("\ngem.mm: low")
    assert not warned()
    for index in range(3):
        add(f"kernel{index}")
        select()
    (warning,) = warned()
    assert warning.startswith(f"{path}:2: ") and "Did you mean 'gemm.mm'" in warning
    assert warning in why().notes


def test_strict_mode_raises_for_a_misspelt_operator_once_the_kernels_arrive(load, add, select):
    KernelRegistry.reset()
    load("gem.mm: low", strict=True)
    add("low")
    for _ in range(2):
        with pytest.raises(OverridesFileError, match=r"gem\.mm"):
            select()


def test_an_operator_that_is_registered_later_gets_no_warning(load, add, select, warned):
    load("gemm.bmm: later\nplugin.op: plugged", strict=True)
    select()
    add("later", op="gemm.bmm")
    select()
    add("plugged", op="plugin.op")
    select()
    overrides_module._report_unmatched_at_exit()
    assert not warned()


def test_an_operator_that_never_appears_is_reported_at_exit(tmp_path):
    path = tmp_path / "overrides.yaml"
    path.write_text("gemm.mm: only\ngemm.matmul: only")
    code = (
        "import sys; from tokenspeed_kernel import registry as r, selection as s;"
        "s.load_config_overrides(sys.argv[1]); r.KernelRegistry.get().register(r.KernelSpec('only', 'gemm', 'mm'), len)"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"{path}:2: ") and "Did you mean 'gemm.mm'" in line


@pytest.mark.parametrize(
    ("typed", "known", "before_builtins", "after_builtins"),
    [
        ("gemm.mmm", "gemm.mm", True, True),
        ("gmem.mm", "gemm.mm", True, True),
        ("attention.dekode", "attention.decode", True, True),
        ("attention.decod", "attention.decode", True, True),
        ("quantization.fp8-with-scale", "quantization.fp8_with_scale", True, True),
        ("gemm.bmm", "gemm.mm", False, True),
        ("attention.mla_decode", "attention.mha_decode", False, True),
        ("quantization.fp4", "quantization.fp8", False, False),
        ("gemm.grouped_mm", "gemm.mm", False, False),
        ("moe.unpermute", "moe.permute", False, False),
        ("attention.encode", "attention.decode", False, False),
    ],
)
def test_typos_are_told_from_siblings(typed, known, before_builtins, after_builtins):
    assert overrides_module.is_typo(typed, known, builtins_loaded=False) == before_builtins
    assert overrides_module.is_typo(typed, known, builtins_loaded=True) == after_builtins
