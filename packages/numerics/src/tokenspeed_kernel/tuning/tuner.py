"""The `Tuner` behind AUTOTUNE: which device, which calls, and when to give up."""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.numerics.definition import OpDefinition, find_definition
from tokenspeed_kernel.numerics.harness.classes import call_of, class_of
from tokenspeed_kernel.numerics.harness.isolation import apart_from_the_caller, real_device
from tokenspeed_kernel.selection import CannotTune, Measurement, ShapeClass, TuningRequest, is_tuned, record_measurement
from tokenspeed_kernel.tuning.lock import my_turn
from tokenspeed_kernel.tuning.trials import run_trials


class DeviceTuner:
    """Runs on inputs that the op's definition generates, on the device that the request is for."""

    def measure(self, request: TuningRequest) -> None:
        device = device_of(request)
        if [spec.solution for spec in request.candidates] == ["reference"]:
            raise CannotTune("only the reference fits")
        with my_turn(patient=False):
            if not is_tuned(request):  # Another thread may have done it meanwhile.
                for shape in [request.shape] if request.shape else _examples(request):
                    measure_class(attrs.evolve(request, shape=shape), device)


TUNER = DeviceTuner()


def measure_class(
    request: TuningRequest, device: torch.device, *, context: int | None = None, strict: bool = False
) -> Measurement:
    """Check and time the candidates, and record the trials. Raises `CannotTune` if the fault is no kernel's.

    `context` is the typical length of the requests in a paged cache, which a shape class does not say.
    """
    op, shape = _definition(request), request.shape
    assert shape is not None
    # The largest call is timed. An odd size from the same class shows what a kernel does with partial tiles.
    odd = {name: 3 * size // 4 | 1 if size > 2 else size for name, size in shape.batch.items()}
    batches = [shape.batch] if odd == shape.batch else [shape.batch, odd]
    if shape.batch and request.serves_every_batch:
        batches.append(dict.fromkeys(shape.batch, 1))
    options = {**shape.options, "context": context}
    try:
        calls = [
            call_of(op, request.format_signature, {**batch, **shape.sizes}, options, request.platform)
            for batch in batches
        ]
    except ValueError as error:
        raise CannotTune(str(error)) from error
    try:
        with my_turn(patient=True), apart_from_the_caller(device):
            trials = run_trials(request, op, calls, device)
    except torch.OutOfMemoryError:
        raise CannotTune("the device has too little free memory for the inputs and their reference") from None
    except torch.AcceleratorError as error:
        raise CannotTune(f"the device is unusable: {str(error).splitlines()[0]}") from error
    return record_measurement(request, trials, strict=strict)


def device_of(request: TuningRequest) -> torch.device:
    """The real device that a request's platform describes, whatever `Platform.override` says."""
    if (device := real_device(request.platform, request.device)) is None:
        raise CannotTune(f"{request.platform.device_name} is simulated")
    return device


def _definition(request: TuningRequest) -> OpDefinition:
    op = find_definition(request.family, request.mode)
    if op is None or op.generator is None or op.tolerance is None:
        raise CannotTune(f"{request.op} has no definition with inputs and an error bound")
    return op


def _examples(request: TuningRequest) -> list[ShapeClass]:
    """A request without a shape is timed on those of the op's benchmark shapes that have its traits."""
    op, signature = _definition(request), request.format_signature
    classes = []
    for params in op.in_variants(op.benchmark_shapes(request.platform), op.variants):
        if all(request.traits.get(name, value) == value for name, value in op.traits(signature, params).items()):
            classes.append(class_of(op, signature, params))
    if not classes:
        raise CannotTune("the request has no shape, and none of the op's benchmark shapes has its traits")
    return list(dict.fromkeys(classes))
