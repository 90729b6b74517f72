"""The one module that touches private names of torch and Triton.

Any release may move them, so none is taken on trust or by version number. Each is looked for, and where it is missing
or behaves otherwise, the public way is used: slower, and as right. Triton is passed in or imported late.
"""

from __future__ import annotations

import copy
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch


def _find(root: object, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    try:
        return operator.attrgetter(path)(root)
    except AttributeError:
        return None


# torch's ops and objects


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    row_scales: torch.Tensor,
    column_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """cuBLAS's FP8 GEMM. The public function has no `out`, and costs the host more."""
    if hasattr(torch, "_scaled_mm"):
        return torch._scaled_mm(a, b, row_scales, column_scales, bias=bias, out_dtype=out_dtype, out=out)
    public: Any = torch.nn.functional
    is_per_tensor = row_scales.numel() == column_scales.numel() == 1
    recipe = public.ScalingType.TensorWise if is_per_tensor else public.ScalingType.RowWise
    result: torch.Tensor
    result = public.scaled_mm(a, b, row_scales, recipe, column_scales, recipe, bias=bias, output_dtype=out_dtype)
    return result if out is None else out.copy_(result)


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own buffers and parameters, by name."""
    try:
        return {**module._buffers, **module._parameters}
    except AttributeError:
        listings = module.named_buffers, module.named_parameters
        return {name: x for listing in listings for name, x in listing(recurse=False, remove_duplicate=False)}


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a tensor is a view of. torch has no public way to ask, and a guess would compile to wrong writes."""
    if not hasattr(torch.Tensor, "_base"):
        raise RuntimeError(f"torch {torch.__version__} hides a view's base: call this op outside torch.compile")
    # Inference mode tracks no views, so there functionalization keeps the base in an attribute of its own.
    return getattr(tensor, "_inference_mode_base", None) if tensor._base is None else tensor._base


def _version_reader() -> Callable[[torch.Tensor], object]:
    # With no counter to read, no two versions are equal, and a tensor counts as written at any time.
    return operator.attrgetter("_version") if hasattr(torch.Tensor, "_version") else lambda tensor: object()


version_of = _version_reader()
"""A value that changes when a tensor is written. For an inference tensor it means nothing, or raises a RuntimeError."""


class Trace(NamedTuple):
    """What torch.compile knows so far of the graph that it is tracing."""

    graph: object  # the same in each pass over one graph
    inputs: list[torch.Tensor]
    is_functionalized: bool


def trace_of(tensor: Any) -> Trace | None:
    """None outside torch.compile. Dynamo answers the NotImplementedError by running the op outside the graph."""
    is_functionalized = hasattr(tensor, "from_functional")
    fake = tensor.from_functional() if is_functionalized else tensor
    if type(fake).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return None
    try:
        if (graph := fake.fake_mode.shape_env) is None:
            return None
        # Dynamo also tracks numbers, and the base of each view, which is no input.
        tracked = [x.fake for x in graph.tracked_fakes or () if not x.source.name.endswith("._base")]
    except AttributeError:
        raise NotImplementedError(
            f"torch {torch.__version__} hides a graph's inputs: call this op outside torch.compile"
        ) from None
    return Trace(graph, list({id(x): x for x in tracked if isinstance(x, torch.Tensor)}.values()), is_functionalized)


def example(size: Any) -> int | None:
    """A dynamic size's value in the traced call, if it has one. `int(size)` alone fixes the graph to that value."""
    value = getattr(_find(size, "node"), "hint", size)
    return None if value is None else int(value)


def process_group_named(name: str) -> Any:
    """By the lookup of torch's own traced collectives. In public, only the default group can be found."""
    if (resolve := _find(torch.distributed, "distributed_c10d._resolve_process_group")) is not None:
        return resolve(name)
    if (world := torch.distributed.group.WORLD) is None or world.group_name != name:
        raise RuntimeError(f"torch {torch.__version__} cannot find a group by name: call this op outside torch.compile")
    return world


def keep_stream_busy(cycles: int) -> None:
    """Delay the current CUDA stream by about this many clock cycles, and not the host."""
    if (sleep := _find(torch.cuda, "_sleep")) is not None:
        sleep(cycles)
        return
    # One SM's worth of a sequential scan takes a cycle or more for each value.
    torch.ones(1, 1, device="cuda").expand(cycles // 64, 2).cumsum(0)


def stop_allocating_to(pool: tuple[int, int]) -> None:
    """After a broken capture. Without it the allocator goes on filling the graph's pool, which only wastes memory."""
    with suppress(AttributeError, RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


# What a replay of launches needs. Without any part of it, calls go through Triton's own launch path.


class TorchShortcuts(NamedTuple):
    """Code that Inductor generates uses the same functions, which skip PyTorch's dispatcher."""

    current_device: Callable[[], int]
    empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
    dispatch_modes: Callable[[], int]
    """How many are in force on this thread."""


class Operator(NamedTuple):
    name: str  # such as "aten::empty"
    overload: str
    is_view: bool


def torch_shortcuts(device_type: str = "cuda") -> TorchShortcuts | None:
    """None unless `layout_check` and `watching_operators` work too."""
    empty = _find(torch, f"_C._dynamo.guards._empty_strided_{device_type}")
    dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack")
    if empty is None or dispatch_modes is None or not _can_watch_tensors():
        return None
    return TorchShortcuts(_find(torch, "_C._cuda_getDevice") or torch.cuda.current_device, empty, dispatch_modes)


def _holds_outside_modes(probe: Callable[[], bool]) -> bool:
    """Asks on a new thread, since the answer is kept, and a torch mode that the first caller is in would change it."""
    answers: list[bool] = []

    def ask() -> None:
        with suppress(Exception):
            answers.append(probe())

    thread = threading.Thread(target=ask)
    with suppress(RuntimeError):  # no thread can start
        thread.start()
        thread.join()
    return any(answers)


@functools.cache
def _can_watch_tensors() -> bool:
    return _holds_outside_modes(_watches_tensors)


def _watches_tensors() -> bool:
    seen: list[Operator] = []
    x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    check = layout_check([x])
    with watching_operators(lambda op, args, result: seen.append(op)):
        x.new_empty(1).view(1, 1)
    tells_apart = check(x.clone()) and not (check(x.T) or check(x[:1]) or check(x.int()))
    return tells_apart and [(op.name, op.is_view) for op in seen] == [("aten::new_empty", False), ("aten::view", True)]


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Compares type, dispatch keys, dtype, device, shape and strides, and keeps no reference to the tensors."""
    dynamo: Any = torch._C._dynamo
    check: Callable[..., bool] = dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check
    return check


@contextmanager
def watching_operators(notify: Callable[[Operator, tuple[Any, ...], Any], None]) -> Iterator[None]:
    """Tell `notify` of each operator that this thread runs, with its arguments and its result."""
    dispatch = importlib.import_module("torch.utils._python_dispatch")
    dispatch._push_mode(_watching_mode()(notify))  # `with mode` would also set flags that all threads share.
    try:
        yield
    finally:
        dispatch._pop_mode()


@functools.cache
def _watching_mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __init__(self, notify: Callable[..., None]) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.notify = notify

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Skipping it would import it, which takes seconds."""
            return False

        def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            self.notify(Operator(func._schema.name, func._overloadname, func.is_view), args, result)
            return result

    return Watching


def started_driver() -> Any:
    """Triton's driver, or None if nothing has started it. The public property would start it."""
    return _find(sys.modules.get("triton"), "runtime.driver._active")


def plain_launch_check(driver: Any) -> Callable[[], bool] | None:
    """Says whether Triton still launches through this driver, with no hook and no debug mode."""
    triton = sys.modules["triton"]

    def is_plain() -> bool:
        return not (
            getattr(runtime.launch_enter_hook, "calls", True)
            or getattr(runtime.launch_exit_hook, "calls", True)
            or runtime.debug
            or runtime.add_stages_inspection_hook
            or compilation.instrumentation_mode
            or drivers._active is not driver
        )

    try:
        drivers, runtime, compilation = triton.runtime.driver, triton.knobs.runtime, triton.knobs.compilation
        # Each is read here, since a hook that is set would keep `is_plain` from reaching the later ones.
        operator.attrgetter("launch_enter_hook", "launch_exit_hook", "debug", "add_stages_inspection_hook")(runtime)
        compilation.instrumentation_mode  # noqa: B018
        backend = triton.compiler.make_backend(driver.get_current_target())
    except Exception:
        return None
    return is_plain if _holds_outside_modes(lambda: _specializes_on_16_bytes(backend)) else None


def _specializes_on_16_bytes(backend: Any) -> bool:
    """Whether a binary depends on no more of a tensor than its dtype and whether it starts on 16 bytes."""
    specialize = importlib.import_module("triton._C.libtriton").native_specialize_impl
    memory = torch.empty(8192, dtype=torch.uint8, device="cpu")
    aligned = memory[-memory.data_ptr() % 4096 :]
    huge = torch.empty(2**33, dtype=torch.uint8, device="meta")
    tensors = [huge, aligned, *(aligned[2**bit :] for bit in range(4, 12))]
    return len({repr(specialize(backend, tensor, False, True, True)) for tensor in tensors}) == 1


class DirectLaunch(NamedTuple):
    """A launcher's C function, and what Triton would pass to it."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


def direct_launcher(compiled: Any, grid: Sequence[int]) -> Callable[..., DirectLaunch]:
    """A function of a stream and a kernel's arguments that does all of Triton's work for a launch but the last call.

    That call differs in each release, so it is observed, on a copy of the launcher. Arguments that Triton only hands on
    may be any objects. This or its result raises if the launcher is not one that it can take apart.
    """
    launcher = copy.copy(compiled.run)
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        raise ValueError("it allocates at each launch")
    function = launcher.launch

    def observe(*arguments: Any) -> None:
        raise _Observed(arguments)

    if isinstance(function, FunctionType):  # It encodes descriptors, and then calls `launcher`.
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple((cells | {"launcher": CellType(observe)}).values())
        launcher.launch = FunctionType(function.__code__, function.__globals__, closure=closure)
        function = cells["launcher"].cell_contents
    else:
        launcher.launch = observe

    def prepare(stream: object, *arguments: object) -> DirectLaunch:
        try:  # After the metadata come that of the launch, and its two hooks.
            launcher(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        except _Observed as observed:
            return DirectLaunch(function, observed.args[0])
        raise ValueError("it does not call its `launch`")

    return prepare


class _Observed(Exception):
    """Carries a call's arguments out of the launcher."""


# Triton's interpreter


def interpreter_hooks(interpreter: Any) -> SimpleNamespace:
    """How it patches `tl` for a launch, and finds a type's numpy twin. Either may be None."""
    return SimpleNamespace(
        patch_language=_find(interpreter, "_patch_lang"), numpy_type=_find(interpreter, "_get_np_dtype")
    )


def replacing_interpreter_hooks(
    interpreter: Any, patch_language: Callable[..., Any], numpy_type: Callable[..., Any]
) -> AbstractContextManager[None]:
    return _replacing(interpreter, {"_patch_lang": patch_language, "_get_np_dtype": numpy_type})


@contextmanager
def _replacing(owner: object, values: dict[str, object]) -> Iterator[None]:
    """Those of the attributes that it has."""
    before = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    for name in before:
        setattr(owner, name, values[name])
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
