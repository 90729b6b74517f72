import json
import math
import re
from html.parser import HTMLParser

import attrs
import pytest

from tokenspeed_kernel.benchmark.result import BenchmarkResult, export_results
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.report import breakdowns, render_report
from tokenspeed_kernel.report.series import roofline, sweeps

H100 = "NVIDIA H100 80GB HBM3"


def result(M=1, us=10.0, kernel="fast", **fields):
    shape = {"M": M, "N": 64, "K": 32}
    plain = BenchmarkResult(kernel, "gemm", "mm", "triton", "torch.bfloat16", "nvidia:9.0", shape, us, us, us, us, us)
    usual = {"tflops": 2.0 * M, "bandwidth_gb_s": 2000.0, "device_name": H100, "selected": True}
    return attrs.evolve(plain, **usual | fields)


def step(part, batch, us, calls, **fields):
    return result(batch, us, **{"source": "llama", "phase": "decode"} | fields, part=part, batch=batch, calls=calls)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


def test_the_page_fetches_nothing_and_its_charts_share_no_id():
    html = render_report([step("qkv", 1, 10, 32), step("qkv", 8, 12, 32, launch_config={"BLOCK_N": 64})])
    page = Page(html)
    ids = page.values("id")
    targets = [re.fullmatch(r"(?:url\()?#([\w-]+)\)?", value)[1] for value in page.values("href", "clip-path", "src")]
    assert page.tags.count("svg") == 3
    assert len(ids) == len(set(ids))
    assert set(targets) <= set(ids)
    assert "://" not in html
    assert "default-src 'none'" in html
    for expected in ("Memory 3350 GB/s", "16-bit 989.5 TFLOP/s", "a decode step of llama", "384", "BLOCK_N=64"):
        assert expected in page.text


def test_names_stay_text_everywhere():
    name = "_$\\frac{$ </title></svg><script>x</script>\"'><img src=x> &amp; {{ 7*7 }} 核\x00\x1b\ud800\u202e"
    texts = "op_mode", "format_name", "device_name", "timing", "timestamp", "note", "source", "phase"
    fields = dict.fromkeys(texts, name) | {"kernel": name, "launch_config": {name: name}}
    results = [step(name, size, 10, 1, shape_params={"M": size, name: name}, **fields) for size in (1, 2)]
    results += [result(kernel="x" * 100_000, error=name, device_name=name)]
    html = render_report({name: results, "other": []}, title=name)
    page = Page(html)
    assert page.tags.count("svg") == 3
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(name[:-4] + r"\x00\x1b\ud800\u202e") == page.text.count("frac") > 20
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]|x{500}", html)


def test_failures_and_impossible_times_are_shown_but_never_drawn():
    bad = [result(2, 7.25, numerics_passed=False), result(4, None, error="Boom")]
    bad += [result(8 + size, us) for size, us in enumerate((0, -1, math.nan, math.inf, 1e300))]
    page = Page(render_report(bad))
    assert "svg" not in page.tags
    assert "7.25" not in page.text
    for expected in ("2 results failed", "Boom", "WRONG", "5 without a valid time", "tskernel bench --model"):
        assert expected in page.text
    (sweep,) = sweeps({"": [result(1), *bad, result(64)]})
    assert ([point.x for point in sweep.series[0].points], sweep.failed) == ([1, 64], 2)


def test_each_device_has_its_own_roofline_and_unknown_ceilings_are_said():
    page = Page(render_report([result(), result(device_name="Laptop"), result(2, tflops=0.0, device_name="Laptop")]))
    assert page.text.count("Memory 3350 GB/s") == page.text.count("unknown for this device") == 1
    assert "1 result with no count of FLOPs" in page.text


def test_recorded_ceilings_come_before_the_datasheets():
    recorded = roofline([result(4, peak_tflops=500.0, peak_bandwidth_gb_s=1500.0)])
    assert (recorded.bandwidth_gb_s, recorded.peaks) == (1500, {500: ""})
    assert attrs.astuple(recorded.series[0].points[0])[:2] == (4, 8)
    assert roofline([result(dtype="torch.float8_e4m3fn")]).peaks == {989.5: "16-bit", 1979: "FP8"}


@pytest.mark.parametrize("key", ["M", "tokens", "batch"])
def test_a_sweep_has_a_line_for_each_kernel_of_one_geometry(key):
    results = [
        result(us=size, kernel=kernel, shape_params={key: size, "K": K})
        for K, sizes in ((32, (8, 1)), (64, (1,)))
        for size in sizes
        for kernel in "ab"
    ]
    (sweep,) = sweeps({"": results})
    assert (sweep.axis, sweep.geometry) == (key, "K=32")
    assert {line.label: [point.y for point in line.points] for line in sweep.series} == {"a": [1, 8], "b": [1, 8]}


def test_a_prefills_axis_is_its_tokens():
    results = [step("attention", n, 1, 1, phase="prefill", shape_params={"batch": 1, "seq_len": n}) for n in (8, 16)]
    assert [point.x for point in sweeps({"": results})[0].series[0].points] == [8, 16]


def test_files_get_their_own_lines_only_where_they_overlap():
    def labels(second):
        return [line.label for line in sweeps({"a": [result(1), result(2)], "b": [result(second)]})[0].series]

    assert (labels(4), labels(2)) == (["fast"], ["fast (a)", "fast (b)"])


def test_charts_beyond_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr("tokenspeed_kernel.report.page._MOST_SWEEPS", 1)
    page = Page(render_report([result(M, format_name=name, tflops=None) for name in "abc" for M in (1, 2)]))
    assert page.tags.count("svg") == 1
    assert "most points, of 3" in page.text


def test_a_step_adds_up_the_selected_kernels_times_their_calls():
    decode, prefill = breakdowns(
        [
            step("norm", 512, 1, 1, phase="prefill"),
            step("norm", 1, 2, 1, shape_params={"M": 1}),
            step("norm", 1, 3, 6),
            step("mlp", 1, 99, 8, timestamp="2025"),
            step("mlp", 1, 10, 8, timestamp="2026"),
            step("mlp", 1, 50, 8, kernel="rival", selected=False, timestamp="2027"),
            step("norm", 8, 4, 1),
            step("mlp", 8, 1, 8, numerics_passed=False),
            result(),
        ]
    )
    assert decode.times_us == {"mlp": {1: 80, 8: None}, "norm": {1: 20, 8: 4}}
    assert (decode.cell("mlp", 1), decode.cell("mlp", 8)) == (("80.0", "80%"), ("FAILED", ""))
    assert (decode.total(1), decode.total(8), prefill.batches) == ("100", "> 4.00", [512])


def test_a_capture_is_one_sum():
    (capture,) = breakdowns([result(M, 2, source="shapes.json", calls=M) for M in (1, 4)])
    assert (capture.times_us, capture.subject) == ({"gemm.mm": {0: 10}}, "the captured calls of shapes.json")


def test_the_users_matplotlib_settings_are_neither_used_nor_changed():
    import matplotlib

    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        assert "Arithmetic intensity" in Page(render_report([result()])).text
        assert (matplotlib.rcParams["text.usetex"], matplotlib.rcParams["svg.fonttype"]) == (True, "path")


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenspeed_kernel.cli.command.load_builtin_kernels", lambda: None)
    export_results([], "empty.json")
    yield lambda arguments: main(["report", *arguments.split()])
    KernelRegistry.reset()


def test_the_command_opens_a_file_of_the_first_release(report, tmp_path, capfd):
    required = [name for name, field in attrs.fields_dict(BenchmarkResult).items() if field.default is attrs.NOTHING]
    records = [{name: result(M).to_dict()[name] for name in required} for M in (1, 2)]
    (tmp_path / "old.json").write_text(json.dumps(records))
    assert report("old.json empty.json ./old.json --json") == 0
    assert json.loads(capfd.readouterr().out) == {"page": "old.html", "results": 2, "failed": 0}
    assert Page((tmp_path / "old.html").read_text(encoding="utf-8")).tags.count("svg") == 1


def test_an_empty_run_gives_a_page_that_says_so(report, tmp_path):
    assert report("empty.json -o new/page.html") == 0
    assert "No benchmark results" in (tmp_path / "new/page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty.json -o ./empty.json", "would replace"),
        ("empty.json -o link.html", "would replace"),
        ("link.html", "would replace"),
        ("empty.json -o other.json", "looks like a results file"),
        ("empty.json -o .", "is a folder"),
        ("empty.json absent.json", "absent.json"),
        ("blank.json", "it is empty"),
        ("huge.json", "too large"),
    ],
)
def test_the_command_refuses_bad_paths_and_files(report, tmp_path, capfd, arguments, message):
    (tmp_path / "link.html").symlink_to("empty.json")
    (tmp_path / "blank.json").touch()
    (tmp_path / "huge.json").write_text(json.dumps([result().to_dict() | {"tflops": 10**400}]))
    assert report(arguments) == 2
    assert message in capfd.readouterr().err
    assert (tmp_path / "empty.json").read_text() == "[]\n"
