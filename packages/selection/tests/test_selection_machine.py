"""Selection against a plain model of its rules, while everything that it depends on changes."""

import os

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tokenspeed_kernel import selection
from tokenspeed_kernel.platform import CapabilityRequirement, Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.signature import dense_tensor_format, format_signature

VARIABLE = "TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM"
BF16, FP16 = (format_signature(x=dense_tensor_format(dtype)) for dtype in ("bfloat16", "float16"))
NAMES = ["k0", "k1", "k2", "k3", "k4"]


def mostly(usual, *others):
    """Keeps most requests satisfiable, so that the ranking is exercised and not only the filter."""
    return st.sampled_from([usual] * 2 * len(others) + list(others))


names = st.sampled_from(NAMES)
targets = st.sampled_from([*NAMES, "s", "t", "s", "t", "unknown"])
objectives = st.sampled_from(["default", "latency", "determinism", "debug"])
scores = st.dictionaries(names, st.sampled_from([-3, 0, 5, 12, 19, 25]))
specs = st.builds(
    KernelSpec,
    name=names,
    family=st.just("gemm"),
    mode=mostly("mm", "bmm"),
    features=st.sampled_from([set(), {"bias"}]),
    solution=st.sampled_from("st"),
    capability=mostly(None, CapabilityRequirement(vendors={"amd"}), CapabilityRequirement(vendors={"nvidia"})),
    format_signatures=mostly({BF16, FP16}, {FP16}),
    traits=mostly({}, {"size": {1}}),
    priority=st.sampled_from([0, 10, 11, 19, 25]),
    tags=st.sets(st.sampled_from(["latency", "determinism"])),
)
requests = st.fixed_dictionaries(
    {
        "format_signature": st.sampled_from([BF16, FP16]),
        "features": mostly(None, {"bias"}),
        "traits": st.sampled_from([None, {"size": 1}, {"size": 2}, {"size": {1}}]),
        "objective": mostly("default", "latency", "determinism"),
        "solution": mostly(None, "s"),
        "override": mostly(None, "t", "k0"),
    }
)


class Table(selection.SelectionOracle):
    """An oracle or a tuner that looks its answers up."""

    def __init__(self, values):
        self.values = values

    def adjust(self, spec, platform, traits):
        return self.values.get(spec.name, 10)

    def measure(self, request):
        return self.values


class Machine(RuleBasedStateMachine):
    def __init__(self, reset, path):
        super().__init__()
        reset()
        self.path = path
        self.specs, self.oracle, self.times, self.file = {}, {}, {}, {}
        self.blocks, self.selectors = [], []
        self.autotune, self.default_objective = False, "default"
        self.use_platform("h100")

    def teardown(self):
        os.environ.pop(VARIABLE, None)
        while self.blocks:
            self.leave_block(0)

    @initialize(initial=st.lists(specs, min_size=5, max_size=7), asked=st.lists(requests, min_size=3, max_size=4))
    def start(self, initial, asked):
        for spec in initial:
            self.register(spec)
        self.selectors = [(request, selection.Selector("gemm", "mm", **request)) for request in asked]

    @rule(spec=specs)
    def register(self, spec):
        self.unregister(spec.name)
        KernelRegistry.get().register(spec, lambda: spec)
        self.specs[spec.name] = spec

    @rule(name=names)
    def unregister(self, name):
        KernelRegistry.get()._unregister(name)
        self.specs.pop(name, None)

    @rule(again=st.lists(specs, max_size=5))
    def reset_registry(self, again):
        KernelRegistry.reset()
        self.specs = {}
        for spec in again:
            self.register(spec)

    @rule(name=st.sampled_from(["h100", "mi300x", "cpu"]))
    def use_platform(self, name):
        self.platform = builtin_platform(name)
        Platform.override(self.platform)

    @rule(values=scores)
    def use_oracle(self, values):
        self.oracle = values
        selection.register_oracle("gemm", Table(values) if values else None)

    @rule(values=scores)
    def use_tuner(self, values):
        self.times = values
        selection.set_tuner(Table(values) if values else None)

    @rule(autotune=st.booleans(), objective=objectives, values=scores)
    def use_policy(self, autotune, objective, values):
        self.use_tuner(values)
        self.check()
        self.autotune, self.default_objective = autotune, objective
        strategy = "autotune" if autotune else "heuristic"
        selection.set_selection_policy(selection.SelectionPolicy(strategy, default_objective=objective))

    @rule(target_name=st.none() | targets)
    def use_variable(self, target_name):
        os.environ.pop(VARIABLE, None)
        if target_name:
            os.environ[VARIABLE] = target_name

    @rule(entry=st.fixed_dictionaries({}, optional={"name": targets, "solution": targets, "objective": objectives}))
    def use_file(self, entry):
        self.file = entry
        self.path.write_text(f"gemm.mm: {entry}" if entry else "")
        selection.load_config_overrides(self.path, strict=False)

    @rule(block=st.tuples(st.just("override"), targets) | st.tuples(st.just("objective"), objectives))
    def enter_block(self, block):
        kind, value = block
        manager = (
            selection.kernel_override("gemm", "mm", value) if kind == "override" else selection.kernel_objective(value)
        )
        manager.__enter__()
        self.blocks.append((block, manager))

    @rule(index=st.integers(0, 3))
    def leave_block(self, index):
        if self.blocks:
            self.blocks.pop(index % len(self.blocks))[1].__exit__(None, None, None)

    def model(self, format_signature, features, traits, objective, solution, override):
        innermost = dict(block for block, _ in self.blocks)
        target = os.environ.get(VARIABLE) or innermost.get("override") or override
        if not target and not solution:
            target = self.file.get("name") or self.file.get("solution")
        if objective == "default":
            objective = innermost.get("objective") or self.file.get("objective") or self.default_objective
        tag = objective.replace("debug", "determinism")

        request = {"format_signature": format_signature, "features": features, "traits": traits}
        field = [
            spec
            for spec in self.specs.values()
            if spec.mode == "mm"
            and not misfits(spec, platform=self.platform, **request)
            and (target in (spec.name, spec.solution) if target else solution in (None, spec.solution))
        ]
        field.sort(
            key=lambda s: (-min(max(self.oracle.get(s.name, 10), 0), 19), tag not in s.tags, -min(s.priority, 19))
        )
        if self.autotune:
            allowed = [spec for spec in field if tag in spec.tags] or ([] if tag == "determinism" else field)
            timed = [spec for spec in allowed if self.times.get(spec.name, -1) >= 0]
            field = sorted(timed, key=lambda spec: self.times[spec.name]) or field
        return field[0] if field else None

    @invariant()
    def check(self):
        for request, selector in self.selectors:
            expected = self.model(**request)
            prepared = outcome(selector.get)
            called = outcome(selection.select_kernel, "gemm", "mm", **request)
            explanation = selection.explain("gemm", "mm", **request)
            listed = [each.name for each in (*explanation.candidates, *explanation.rejected)]
            assert sorted(listed) == sorted(name for name, spec in self.specs.items() if spec.mode == "mm")
            if expected is None:
                assert prepared == called == explanation.error is not None
                assert explanation.selected is None and "[SELECTED]" not in str(explanation)
            else:
                assert prepared is called is selector.get()
                assert called() is called.spec is expected
                assert explanation.selected == explanation.candidates[0].name == expected.name
                (marked,) = [line for line in str(explanation).splitlines() if "[SELECTED]" in line]
                assert marked.split()[:2] == ["1.", expected.name]

    @rule()
    def cached_equals_fresh(self):
        cached = [outcome(selector.get) for _, selector in self.selectors]
        KernelRegistry.get().clear_cache()
        assert cached == [outcome(selection.Selector("gemm", "mm", **request).get) for request, _ in self.selectors]


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except selection.NoKernelFoundError as error:
        return str(error)


def test_every_way_to_ask_agrees_with_the_model(reset_selection, tmp_path):
    run_state_machine_as_test(
        lambda: Machine(reset_selection, tmp_path / "overrides.yaml"),
        settings=settings(max_examples=100, stateful_step_count=25),
    )
