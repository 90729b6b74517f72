"""Replays, through Triton's own binding and NVIDIA launcher. Only the compiler and the C code are stood in for."""

import contextlib
import functools
import threading
import weakref
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenspeed_kernel.ops import internals
from tokenspeed_kernel.ops.gemm.formats import dense
from tokenspeed_kernel.ops.triton_support import View, forget_replays, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.replay import cache, host
from tokenspeed_kernel.ops.triton_support.watching import watched
from tokenspeed_kernel.platform import Platform
from tokenspeed_kernel.registry import KernelRegistry, register_kernel
from tokenspeed_kernel.selection.fingerprint import source_digest

triton = pytest.importorskip("triton")
nvidia = pytest.importorskip("triton.backends.nvidia.driver")

WARM = cache._PLAIN_CALLS + 1


def body(source, target, count, FLAG: tl.constexpr = False):
    pass


def plain(value):
    """What the C launcher makes of an argument."""
    if isinstance(value, tuple | list):
        return [x for item in value for x in plain(item)]
    if hasattr(value, "block_shape"):
        return [value.base.data_ptr(), *value.shape, *value.strides]
    return [value.data_ptr() if isinstance(value, torch.Tensor) else getattr(value, "address", value)]


class TensorMap:
    def __init__(self, address):
        self.address = address


class Compiled(triton.compiler.CompiledKernel):
    def __init__(self, src, options, driver):
        form = {"swizzle": 3, "elem_size": 4, "elem_type": 7, "block_size": [8, 32], "fp4_padded": False}
        self.src, self.name, self.module, self.function, self.packed_metadata = src, "body", 1, 11, (4, 1, 0)
        self.metadata = SimpleNamespace(
            **{f"{kind}_scratch_{what}": 0 for kind in ("global", "profile") for what in ("size", "align")},
            tensordesc_meta=[form for kind in src.signature.values() if str(kind).startswith("tensordesc")],
            launch_cooperative_grid=False,
            launch_pdl=options["launch_pdl"],
        )
        self._run = driver.launcher_type(src, self.metadata)

    def __del__(self):
        pass


class OpaqueLauncher:
    """That of a release to come, which cannot be taken apart."""

    def __init__(self, src, metadata):
        self.hidden = nvidia.CudaLauncher(src, metadata)

    def __call__(self, *args):
        self.hidden(*args)


class Driver:
    launcher_type = nvidia.CudaLauncher

    def __init__(self):
        self.utils, self.sent, self.stream, self.device, self.encoded, self.bound = self, [], 5, 0, 0, 0

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", 90, 32)

    def fill_tma_descriptor(self, address, *form):
        self.encoded += 1
        return TensorMap(address)

    fill_tma_descriptor_tiled = fill_tma_descriptor

    def build_signature_metadata(self, kinds):
        return repr(kinds).encode()

    def launch(self, *args):
        """Triton 3.7 moved the metadata and the hooks, and packed the kernel's arguments into one."""
        packed = hasattr(nvidia, "PyKernelArg")
        metadata, hook, arguments = (*args[8:10], args[-1]) if packed else (*args[10:12], args[13:])
        if hook is not None:
            hook(metadata)
        setting = args[: 8 if packed else 10]
        self.sent.append(SimpleNamespace(setting=setting, stream=args[3], arguments=plain(arguments[:-1])))

    def kernel(self):
        kernel = triton.runtime.JITFunction(body)

        def compile(key, signature, device, constexprs, options, attrs, warmup):
            src = triton.compiler.ASTSource(kernel, signature, constexprs, attrs)
            compiled = kernel.device_caches[device][0][key] = Compiled(src, vars(options), self)
            return compiled

        def run(*args, run=kernel.run, **kwargs):
            self.bound += 1
            return run(*args, **kwargs)

        kernel._do_compile, kernel.run = compile, run
        return kernel

    def replays(self, launcher, *args, **kwargs):
        """Whether this call launched without Triton's binding."""
        bound, self.sent = self.bound, []
        self.result = launcher(*args, **kwargs)
        assert self.sent
        return self.bound == bound

    def warm(self, launcher, *args, **kwargs):
        for _ in range(WARM):
            launcher(*args, **kwargs)
        return self.replays(launcher, *args, **kwargs)


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    shortcuts = internals.torch_shortcuts("cpu")._replace(current_device=driver.get_current_device)
    gpu = host.Gpu(lambda x, device: x.is_cpu, shortcuts, internals.plain_launch_check(driver))
    monkeypatch.setattr(host, "INTERPRETED", False)
    monkeypatch.setattr(host, "_gpu", lambda active: gpu if active is driver else None)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(nvidia, "compile_module_from_src", lambda **_: driver, raising=False)
    if hasattr(nvidia, "PyKernelArg"):
        monkeypatch.setattr(nvidia, "PyKernelArg", SimpleNamespace)
    yield driver
    forget_replays()


@pytest.fixture
def kernel(driver):
    return watched(driver.kernel())


@pytest.fixture
def launcher(kernel):
    @replayed(unused=("hint",))
    def launcher(x, out=None, *, count=3, config=None, hint=None):
        assert hint is None
        out = x.new_empty((1, *x.shape)) if out is None else out
        first, second = x.new_empty(100), torch.empty(7, dtype=torch.int32)
        kernel[2, 3](view(x[1:]), (first, second[4:]), count)
        kernel[lambda _: (4,)](view(first), count=count, target=out, FLAG=True, launch_pdl=True)
        return (out.flatten(0, 1) if out.ndim == 3 else out), None

    return launcher


def matrix(offset=0):
    return torch.empty(4 * 32 + offset)[offset:].view(4, 32)


@pytest.mark.parametrize("launcher_type", [nvidia.CudaLauncher, OpaqueLauncher])
def test_a_replay_sends_what_triton_sends(driver, launcher, launcher_type, caplog):
    x, out, driver.launcher_type = matrix(), matrix(), launcher_type
    with caplog.at_level("DEBUG", "tokenspeed_kernel.ops.triton_support.replay"):
        assert driver.warm(launcher, matrix(), matrix())
    assert ("Triton's own launcher" in caplog.text) == (launcher_type is OpaqueLauncher)
    driver.stream = 6

    def sent():
        (_, _, _, _, first, second, _), _ = (launch.arguments for launch in driver.sent)
        assert first % 16 == second % 16 == 0 and not first - 12 <= second < first + 400
        # A stride of 1 is compiled in.
        names = {first: "first", second: "second", 1: None}
        return [(launch.setting, [names.get(a, a) for a in launch.arguments]) for launch in driver.sent]

    assert driver.replays(launcher, x, out) and driver.result[0] is out
    replay = sent()
    assert not driver.replays(launcher.__wrapped__, x, out)
    assert replay == sent()


def test_calls_that_alternate_on_the_same_shapes_need_no_key(driver, launcher, monkeypatch):
    x = matrix()
    assert driver.warm(launcher, x, count=3) and driver.warm(launcher, x, count=5)
    monkeypatch.setattr("tokenspeed_kernel.ops.triton_support.replay.cache.key_of", pytest.fail)
    for count in 3, 5, 3:
        assert driver.replays(launcher, x, count=count) and count in driver.sent[0].arguments


def test_results_are_new_and_no_tensor_is_kept(driver, launcher):
    x = matrix()
    assert driver.warm(launcher, x)
    before = driver.result[0]
    assert driver.replays(launcher, x)
    out, nothing = driver.result
    assert (out.shape, out.stride(), nothing) == (x.shape, x.stride(), None)
    assert before.data_ptr() != out.data_ptr() == driver.sent[1].arguments[4]
    kept = weakref.ref(x)
    del x
    assert kept() is None


class Subclass(torch.Tensor):
    pass


OTHER_CALLS = {
    "shape": lambda x, out: ((x[:3], out), {}),
    "strides": lambda x, out: ((torch.empty(4, 64)[:, :32], out), {}),
    "dtype": lambda x, out: ((x.view(torch.int32), out), {}),
    "alignment": lambda x, out: ((x, matrix(1)), {}),
    "same tensor": lambda x, out: ((x, x), {}),
    "same address": lambda x, out: ((x, x[:]), {}),
    "no tensor": lambda x, out: ((x, None), {}),
    "subclass": lambda x, out: ((x.as_subclass(Subclass), out), {}),
    "number": lambda x, out: ((x, out), {"count": 4}),
    "type": lambda x, out: ((x, out), {"count": 0}),
    "sign": lambda x, out: ((x, out), {"count": -0.0}),
    "config": lambda x, out: ((x, out), {"config": MappingProxyType({"stages": 3})}),
}


@pytest.mark.parametrize("change", OTHER_CALLS)
def test_another_kind_of_call_is_not_given_the_replay(driver, launcher, change):
    keywords = {"count": 0.0, "config": MappingProxyType({"stages": 2})}
    assert driver.warm(launcher, matrix(), matrix(), **keywords)
    args, changed = OTHER_CALLS[change](matrix(), matrix())
    assert not driver.replays(launcher, *args, **keywords | changed)
    assert driver.warm(launcher, *args, **keywords | changed) == (change != "subclass")
    assert driver.replays(launcher, matrix(), matrix(), **keywords)


def test_keywords_count_by_name_and_content(driver, launcher):
    x, config = matrix(), {"stages": 2}
    assert driver.warm(launcher, x, count=2, config=config, hint=1)
    assert driver.replays(launcher, x, count=2, config=config, hint=2)
    config["stages"] = 3
    assert not driver.replays(launcher, x, count=2, config=config, hint=1)
    assert driver.warm(launcher, x, count=2, config=3)
    assert not driver.replays(launcher, x, config=2, count=3)
    assert not driver.warm(launcher, x, config=functools.partial(print, x))


def test_views_follow_their_own_argument_in_a_shared_storage(driver, launcher):
    both = torch.empty(12, 32)
    assert driver.warm(launcher, both[:4], both[1:5])
    assert driver.replays(launcher, both[8:], both[:4])
    assert (driver.sent[0].arguments[0], driver.sent[1].arguments[4]) == (both[9].data_ptr(), both.data_ptr())


def test_a_padded_result_keeps_its_layout(driver, kernel):
    @replayed()
    def launcher(x):
        out = x.new_empty(3, 8).T[1:6]
        kernel[1,](x, out, 2)
        return out

    assert driver.warm(launcher, matrix())
    out = driver.result
    assert (out.shape, out.stride(), out.storage_offset()) == ((5, 3), (1, 8), 1)
    assert driver.sent[0].arguments[1] == out.data_ptr()


TABLE = torch.zeros(4)
DEEDS = {
    "zeros": lambda x: x.new_zeros(4),
    "copy": lambda x: x.new_empty(4).copy_(x[0, :4]),
    "contiguous": lambda x: x.T.contiguous(),
    "reshape": lambda x: x.T.reshape(-1),
    "conversion": lambda x: x.to(torch.float16),
    "value": lambda x: x[int(x[0, 0] * 0 > 1)],
    "item": lambda x: (x[0, 0].item(), x)[1],
    "global": lambda x: TABLE,
    "view of a global": lambda x: TABLE[1:],
    "storage offset": lambda x: x.as_strided((4,), (1,), 0),
    "address": lambda x: x.data_ptr() | 2**40,
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("deed", DEEDS)
def test_a_call_that_does_more_is_never_replayed(driver, kernel, deed, mode):
    @replayed()
    def launcher(x, name):
        kernel[1,](x, DEEDS.get(name, torch.t)(x), 2)

    with mode():
        assert driver.warm(launcher, matrix(), "nothing")
        assert not driver.warm(launcher, matrix(), deed)


def test_other_kernels_streams_and_results_are_noticed(driver, kernel):
    foreign = driver.kernel()

    @replayed()
    def launcher(x, deed):
        driver.stream += deed == "stream"
        kernel[1,](x, x, 2)
        driver.stream -= deed == "stream"
        if deed == "foreign":
            foreign[1,](x, x, 2)
        return {"view": x[1:], "number": 3}.get(deed)

    deeds = ("nothing", "stream", "foreign", "view", "number")
    assert [deed for deed in deeds if driver.warm(launcher, matrix(), deed)] == ["nothing"]
    assert not driver.warm(launcher, torch.empty(4, 32, device="meta"), "nothing")


def test_a_launcher_inside_another_is_recorded_with_it(driver, launcher):
    outer = replayed()(lambda x: launcher(x.T))
    assert driver.warm(launcher, matrix().T) and driver.warm(outer, matrix())
    assert len(driver.sent) == 2


class Passing(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_it_is_off_while_the_process_differs(driver, launcher, monkeypatch):
    x, runtime, seen = matrix(), triton.knobs.runtime, []
    assert driver.warm(launcher, x)
    for owner, name, value in (
        (runtime.launch_enter_hook, "calls", [seen.append]),
        (runtime, "launch_enter_hook", seen.append),
        (runtime.launch_exit_hook, "calls", [seen.append]),
        (runtime, "debug", True),
        (driver, "device", 1),
        (Platform, "generation", -1),
        (triton.runtime.driver, "_active", Driver()),
        (cache, "is_dynamo_compiling", lambda: True),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not driver.replays(launcher, x), name
        assert driver.replays(launcher, x)
    assert len(seen) == 4
    with Passing():
        assert not driver.warm(launcher, x)
    forget_replays()
    monkeypatch.setenv(host.VARIABLE, "0")
    assert not driver.warm(launcher, x)


def test_only_nvidias_own_driver_is_replayed():
    assert host._gpu(Driver()) is None


def test_a_failing_call_leaves_nothing_behind(driver, kernel):
    @replayed()
    def launcher(x):
        raise ValueError("no")

    for _ in range(WARM + 1):
        with pytest.raises(ValueError, match="no"):
            launcher(matrix())
    assert host.current_host() is not None and not cache._one_recording.locked()


@pytest.mark.parametrize("launcher_type", [nvidia.CudaLauncher, OpaqueLauncher])
def test_descriptors_follow_the_address_and_are_encoded_once(driver, kernel, launcher_type):
    from triton.tools.tensor_descriptor import TensorDescriptor

    driver.launcher_type = launcher_type

    @replayed()
    def launcher(x):
        kernel[1,](TensorDescriptor.from_tensor(x[1:], [8, 32]), View(x, 0, 0, 0), 2)

    x, y = matrix(), matrix()
    assert driver.warm(launcher, x) and driver.replays(launcher, y)
    encoded = driver.encoded
    for tensor in x, y:
        assert driver.replays(launcher, tensor)
        assert driver.sent[0].arguments == [tensor[1].data_ptr(), 3, 32, 32, 1, tensor.data_ptr(), 0, 0, 0, 2]
    assert driver.encoded == encoded + 2 * (launcher_type is OpaqueLauncher)


def test_the_cache_is_bounded(driver, launcher, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KEYS", 4)
    assert driver.warm(launcher, matrix())
    for count in range(4):
        launcher(matrix(), count=count)
    assert not driver.replays(launcher, matrix())


def test_a_recording_does_not_see_other_threads(driver, kernel):
    def elsewhere():
        kernel[9,](torch.zeros(4), torch.zeros(4), 2)

    @replayed()
    def launcher(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        kernel[1,](x, x, 2)

    assert driver.warm(launcher, matrix()) and len(driver.sent) == 1


def test_the_tuner_sees_the_launcher_behind_the_wrapper():
    def digest(tile):
        scope = {}
        exec(f"def launcher(x): return {tile}", scope)
        KernelRegistry.reset()
        register = register_kernel("gemm", "mm", name="wrapped", solution="x", signatures=[dense(torch.bfloat16)])
        register(replayed()(scope["launcher"]))
        return source_digest("wrapped")

    try:
        assert digest(64) == digest(64) != digest(128)
    finally:
        KernelRegistry.reset()
