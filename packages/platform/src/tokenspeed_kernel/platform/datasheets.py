"""Published ceilings of the cards we know, looked up by the name that the driver reports."""

from __future__ import annotations

import attrs

MATHS = ("fp32", "bf16", "fp16", "fp8")


@attrs.frozen
class Datasheet:
    """Memory bandwidth in GB/s, and TFLOP/s without sparsity, accumulating in fp32. ``fp32`` is not TF32."""

    sm_count: int
    memory_bandwidth: float
    fp32: float
    half: float
    fp8: float | None


_DATASHEETS = {
    "NVIDIA A100-SXM4-40GB": Datasheet(108, 1555.0, 19.5, 312.0, None),
    "NVIDIA A100-SXM4-80GB": Datasheet(108, 2039.0, 19.5, 312.0, None),
    "NVIDIA A100-PCIE-40GB": Datasheet(108, 1555.0, 19.5, 312.0, None),
    "NVIDIA A100 80GB PCIe": Datasheet(108, 1935.0, 19.5, 312.0, None),
    "NVIDIA L40S": Datasheet(142, 864.0, 91.6, 362.0, 733.0),
    "NVIDIA H100": Datasheet(132, 3350.0, 67.0, 989.5, 1979.0),
    "NVIDIA H100 80GB HBM3": Datasheet(132, 3350.0, 67.0, 989.5, 1979.0),
    "NVIDIA H100 PCIe": Datasheet(114, 2000.0, 51.0, 756.5, 1513.0),
    "NVIDIA H100 NVL": Datasheet(132, 3900.0, 60.0, 835.5, 1670.5),
    "NVIDIA H200": Datasheet(132, 4800.0, 67.0, 989.5, 1979.0),
    "NVIDIA H200 NVL": Datasheet(132, 4800.0, 60.0, 835.5, 1670.5),
    "NVIDIA B200": Datasheet(148, 8000.0, 75.0, 2250.0, 4500.0),
    "NVIDIA GeForce RTX 5090": Datasheet(170, 1792.0, 104.8, 209.5, 419.0),
    "AMD Instinct MI300X": Datasheet(304, 5300.0, 163.4, 1307.4, 2614.9),
    "AMD Instinct MI325X": Datasheet(304, 6000.0, 163.4, 1307.4, 2614.9),
    "AMD Instinct MI355X": Datasheet(256, 8000.0, 157.3, 2516.6, 5033.2),
}


def find_datasheet(device_name: str, sm_count: int | None = None) -> Datasheet | None:
    """The whole name must match, and the SM count if given: a card's variant or partition has other ceilings."""
    sheet = _DATASHEETS.get(device_name)
    return sheet if sheet is not None and sm_count in (None, sheet.sm_count) else None
