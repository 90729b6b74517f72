"""Links between GPUs, and the CPUs nearest to each. Every probe is optional: one that fails answers "unknown".

Neither multi-GPU probe has run on real hardware.
"""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any

import attrs

logger = logging.getLogger(__name__)

_TOPOLOGIES = ("single_gpu", "pcie", "nvlink_pairs", "nvlink_full", "nvswitch", "xgmi_pairs", "xgmi_full")
_SYSFS = Path("/sys")
_KFD_LINK_XGMI = 11
# NVML numbers the versions 1.0, 2.0, 2.2, 3.0, 3.1, 4.0, 5.0 and 6.0 from one.
_NVLINK_GENERATIONS = dict(enumerate((1, 2, 2, 3, 3, 4, 5, 6), start=1))


def _matrix(rows: Iterable[Iterable[float]] | None) -> tuple[tuple[float, ...], ...] | None:
    return None if rows is None else tuple(tuple(row) for row in rows)


@attrs.frozen
class InterconnectInfo:
    """How the visible GPUs are joined. ``bandwidth_matrix[i][j]`` is GB/s from GPU i to GPU j, where known."""

    topology: str = attrs.field(validator=attrs.validators.in_(_TOPOLOGIES))
    bandwidth_matrix: tuple[tuple[float, ...], ...] | None = attrs.field(default=None, converter=_matrix)
    nvlink_version: int | None = None
    nvswitch_present: bool = False


def pci_address(properties: Any) -> str | None:
    """A torch device's address as sysfs spells it. Unlike an index, it survives CUDA_VISIBLE_DEVICES."""
    try:
        return _format_address(properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
    except AttributeError:
        return None


def local_cpus(address: str | None) -> tuple[int, ...]:
    """The CPUs on the device's NUMA node."""
    if address is None:
        return ()
    try:
        text = (_SYSFS / "bus/pci/devices" / address / "local_cpulist").read_text()
        spans = [span.split("-") for span in text.strip().split(",")]
        return tuple(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
    except (OSError, ValueError):
        return ()


def probe_interconnect(vendor: str, addresses: Sequence[str | None]) -> InterconnectInfo | None:
    """How the GPUs at these addresses are joined, or None if that cannot be found out."""
    if len(addresses) == 1:
        return InterconnectInfo("single_gpu")
    known = [address for address in addresses if address is not None]
    if len(set(known)) != len(addresses):  # Partitions of one card share its address.
        return None
    try:
        return _probe_nvlink(known) if vendor == "nvidia" else _probe_xgmi(known)
    except Exception as error:  # NVML has its own exception types, and no op should fail over topology.
        logger.debug("The GPU interconnect is unknown: %r", error)
        return None


def comms_features(interconnect: InterconnectInfo | None) -> frozenset[str]:
    topology = "" if interconnect is None else interconnect.topology
    if topology in ("nvlink_full", "nvswitch"):
        return frozenset({"comms:nvlink", "comms:nvlink_full", "comms:symmetric_memory"})
    if topology == "nvlink_pairs":
        return frozenset({"comms:nvlink"})
    return frozenset({"comms:symmetric_memory"} if topology == "xgmi_full" else ())


def _format_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def _classify(link: str, linked: Sequence[bool]) -> str:
    if all(linked):
        return f"{link}_full"
    return f"{link}_pairs" if any(linked) else "pcie"


def _probe_nvlink(addresses: Sequence[str]) -> InterconnectInfo:
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    try:
        handles = [nvml.nvmlDeviceGetHandleByPciBusId(address) for address in addresses]
        linked = [
            nvml.nvmlDeviceGetP2PStatus(a, b, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK
            for a, b in permutations(handles, 2)
        ]
        if not any(linked):
            return InterconnectInfo("pcie")
        version, switched = _describe_nvlink(nvml, handles[0])
        topology = "nvswitch" if switched and all(linked) else _classify("nvlink", linked)
        return InterconnectInfo(topology, nvlink_version=version, nvswitch_present=switched)
    finally:
        nvml.nvmlShutdown()


def _describe_nvlink(nvml: Any, handle: object) -> tuple[int | None, bool]:
    """The NVLink generation of the device's first live link, and whether a switch is at its far end."""
    version, switched = None, False
    with suppress(nvml.NVMLError):  # Raised past the last link, and by virtual machines that hide the far end.
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            if nvml.nvmlDeviceGetNvLinkState(handle, link):
                version = _NVLINK_GENERATIONS.get(nvml.nvmlDeviceGetNvLinkVersion(handle, link))
                far_end = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
                switched = far_end == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                break
    return version, switched


def _probe_xgmi(addresses: Sequence[str]) -> InterconnectInfo:
    """Read the link graph that the amdgpu driver publishes. Its bandwidths are in MB/s."""
    node_at = {}
    for node in (_SYSFS / "class/kfd/kfd/topology/nodes").iterdir():
        with suppress(OSError):  # A container may not read the nodes of GPUs that it was not given.
            fields = _kfd_properties(node / "properties")
            if fields.get("simd_count"):
                location = fields["location_id"]
                node_at[_format_address(fields["domain"], location >> 8, (location >> 3) & 0x1F)] = node
    nodes = [node_at[address] for address in addresses]
    links = {}
    for node in nodes:
        for path in node.glob("io_links/*/properties"):
            with suppress(OSError):
                fields = _kfd_properties(path)
                if fields["type"] == _KFD_LINK_XGMI:
                    links[node.name, str(fields["node_to"])] = fields.get("max_bandwidth", 0) / 1000
    topology = _classify("xgmi", [(a.name, b.name) in links for a, b in permutations(nodes, 2)])
    matrix = [[links.get((a.name, b.name), 0.0) for b in nodes] for a in nodes]
    return InterconnectInfo(topology, matrix if any(map(any, matrix)) else None)


def _kfd_properties(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, path.read_text().splitlines())}
