"""Detection, from mocked device properties and from the real machine."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tokenspeed_kernel.platform import (
    InterconnectInfo,
    Platform,
    PlatformInfo,
    builtin_platform,
    current_platform,
    platform_for_device,
)

L40S = {"name": "NVIDIA L40S", "major": 8, "minor": 9, "multi_processor_count": 142}


def amd(target, **changes):
    # ROCm builds of torch may lack the CUDA-only properties.
    absent = dict.fromkeys(("shared_memory_per_block", "shared_memory_per_multiprocessor", "memory_clock_rate"))
    return {"name": "AMD card", "gcnArchName": target, **absent, **changes}


@pytest.mark.parametrize(("name", "bandwidth"), [("NVIDIA H100 80GB HBM3", 3350), ("NVIDIA H200", 4800)])
def test_hopper_cards_get_their_datasheet_and_shared_memory(gpus, name, bandwidth):
    gpus({"name": name})
    platform = PlatformInfo.detect()
    assert (platform.vendor, platform.arch, platform.device_name) == ("nvidia", "9.0", name)
    assert (platform.memory_bandwidth, platform.peak_tflops("bf16"), platform.peak_tflops("fp8")) == (
        bandwidth,
        989.5,
        1979,
    )
    assert (platform.max_shared_memory_per_sm, platform.max_shared_memory_per_block) == (233472, 232448)
    assert (platform.sm_count, platform.l2_cache_size, platform.total_memory) == (132, 50 << 20, 81079 << 20)
    assert platform.sm_features == builtin_platform("h100").sm_features
    assert platform.interconnect == InterconnectInfo("single_gpu")
    assert "runtime:cuda_graph" in platform.features


@pytest.mark.parametrize(
    "card", [{"name": "NVIDIA H20"}, {"name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}, {"multi_processor_count": 16}]
)
def test_unknown_cards_and_partitions_borrow_no_datasheet(gpus, card):
    gpus({**card, "memory_clock_rate": 1000000, "memory_bus_width": 640})
    assert PlatformInfo.detect().peak_tflops("bf16") is None
    assert PlatformInfo.detect().memory_bandwidth == 160  # What the driver reports: 2 x 1 GHz x 80 bytes.
    gpus({**card, "memory_clock_rate": None})
    assert PlatformInfo.detect().memory_bandwidth is None


@pytest.mark.parametrize(
    ("version", "features"),
    [
        ((6, 1), ""),
        ((7, 5), "f16"),
        ((8, 6), "f16 int8 async_copy"),
        ((8, 9), "f16 int8 async_copy f8"),
        ((9, 0), "f16 int8 async_copy f8 tma cluster"),
        ((10, 0), "f16 int8 async_copy f8 tma cluster f4"),
    ],
)
def test_nvidia_features_accumulate(gpus, version, features):
    gpus({"major": version[0], "minor": version[1]})
    assert {name.split(":")[1] for name in PlatformInfo.detect().sm_features} == set(features.split())


@pytest.mark.parametrize(
    ("target", "arch", "features", "shared_kib"),
    [
        ("gfx906", "9.0", "", 64),
        ("gfx90c", "9.0", "", 64),
        ("gfx90a:sramecc+:xnack-", "9.0", "f16", 64),
        ("gfx942:sramecc+:xnack-", "9.4", "f16 f8", 64),
        ("gfx950", "9.5", "f16 f8 f4 async_copy", 160),
        ("gfx1030", "10.3", "", 64),
        ("gfx1100", "11.0", "f16", 64),
        ("gfx1151", "11.5", "f16", 64),
        ("gfx1201", "12.0", "f16 f8", 64),
    ],
)
def test_any_gfx_number_is_parsed(gpus, target, arch, features, shared_kib):
    gpus(amd(target), hip="7.0")
    platform = PlatformInfo.detect()
    assert (platform.vendor, platform.arch, platform.memory_bandwidth) == ("amd", arch, None)
    assert {name.split(":")[1] for name in platform.sm_features} == set(features.split())
    assert platform.max_shared_memory_per_block == platform.max_shared_memory_per_sm == shared_kib << 10
    assert platform.is_fp8e4m3fnuz == (arch == "9.4")


def test_an_unreadable_gfx_name_is_an_error(gpus):
    gpus(amd("radeon"), hip="7.0")
    with pytest.raises(ValueError, match="'radeon' is not an AMD target name"):
        PlatformInfo.detect()


def test_without_a_gpu_only_explicit_gpu_detection_fails(gpus):
    gpus()
    assert current_platform() is Platform.get() is platform_for_device("cpu")
    assert current_platform().is_cpu and current_platform().total_memory > 0
    for ask in (PlatformInfo.detect, lambda: platform_for_device("cuda"), lambda: platform_for_device("cuda:0")):
        with pytest.raises(RuntimeError, match="requires an NVIDIA CUDA or AMD ROCm GPU"):
            ask()


def test_each_device_has_its_own_platform(gpus):
    gpus({}, L40S, current=1)
    assert platform_for_device(torch.device("cuda", 0)).is_hopper
    assert platform_for_device("cuda:1") is platform_for_device("cuda") is platform_for_device(None) is Platform.get()
    assert Platform.get().device_name == "NVIDIA L40S"
    assert platform_for_device(torch.device("meta")) is platform_for_device("cpu:0") is platform_for_device("cpu")
    gpus({}, L40S, current=0)
    assert platform_for_device("cuda").is_hopper


@pytest.mark.parametrize(("name", "message"), [("cuda:1", "no device cuda:1"), ("mps", "Unsupported device 'mps'")])
def test_a_device_that_is_not_there_is_an_error(gpus, name, message):
    gpus({})
    with pytest.raises(ValueError, match=message):
        platform_for_device(name)


def test_threads_share_one_detection(gpus):
    gpus({})
    with ThreadPoolExecutor(8) as pool:
        assert len({id(platform) for platform in list(pool.map(platform_for_device, ["cuda:0", None] * 8))}) == 1


def test_an_override_wins_on_every_device_until_reset(gpus):
    gpus({})
    detected, start = Platform.get(), Platform.generation
    Platform.override(builtin_platform("mi300x"))
    assert {platform_for_device(name) for name in (None, "cpu", "cuda:0", "cuda:7")} == {builtin_platform("mi300x")}
    assert Platform.generation == start + 1
    Platform.reset()
    assert Platform.get() == detected and Platform.get() is not detected
    assert Platform.generation == start + 2
    with pytest.raises(TypeError, match="builtin_platform"):
        Platform.override("h100")


def test_the_cpu_platform_does_not_even_import_torch(run_python):
    code = """
        import sys
        from tokenspeed_kernel.platform import installed_libraries, platform_for_device
        installed_libraries()
        print(platform_for_device("cpu").vendor, {"torch", "triton"} & set(sys.modules))
    """
    assert run_python(code) == "cpu set()"


def test_without_torch_the_platform_is_the_cpu(run_python):
    code = """
        import sys
        sys.modules["torch"] = None
        from tokenspeed_kernel.platform import builtin_platform, current_platform
        print(current_platform().vendor, builtin_platform("b200").generation_name)
    """
    assert run_python(code) == "cpu Blackwell"


@pytest.mark.parametrize(("text", "cpus"), [("0-2,8\n", (0, 1, 2, 8)), ("\n", ()), ("junk", ()), (None, ())])
def test_numa_affinity_is_read_if_it_can_be(gpus, sysfs, text, cpus):
    gpus({})
    if text is not None:
        sysfs("bus/pci/devices/0000:1a:00.0/local_cpulist", text)
    assert PlatformInfo.detect().numa_cpu_affinity == cpus


def fake_nvml(linked, far_end):
    class NVMLError(Exception):
        pass

    def far_end_type(handle, link):
        if far_end is None:
            raise NVMLError
        return far_end

    calls = []
    return SimpleNamespace(
        calls=calls,
        NVMLError=NVMLError,
        NVML_P2P_CAPS_INDEX_NVLINK=2,
        NVML_P2P_STATUS_OK=0,
        NVML_NVLINK_MAX_LINKS=18,
        NVML_NVLINK_DEVICE_TYPE_SWITCH=2,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlDeviceGetHandleByPciBusId=lambda address: int(address.split(":")[1], 16) - 0x1A,
        nvmlDeviceGetP2PStatus=lambda a, b, capability: 0 if linked(a, b) else 5,
        nvmlDeviceGetNvLinkState=lambda handle, link: link > 0,
        nvmlDeviceGetNvLinkVersion=lambda handle, link: 6,
        nvmlDeviceGetNvLinkRemoteDeviceType=far_end_type,
    )


@pytest.mark.parametrize(
    ("linked", "far_end", "expected", "comms"),
    [
        (lambda a, b: True, 2, InterconnectInfo("nvswitch", None, 4, True), "nvlink nvlink_full symmetric_memory"),
        (lambda a, b: True, None, InterconnectInfo("nvlink_full", None, 4), "nvlink nvlink_full symmetric_memory"),
        (lambda a, b: a // 2 == b // 2, 0, InterconnectInfo("nvlink_pairs", None, 4), "nvlink"),
        (lambda a, b: False, 0, InterconnectInfo("pcie"), ""),
        (lambda a, b: 1 / 0, 0, None, ""),
    ],
)
def test_nvlink_topologies(gpus, monkeypatch, linked, far_end, expected, comms):
    gpus({}, {}, {}, {})
    monkeypatch.setitem(sys.modules, "pynvml", nvml := fake_nvml(linked, far_end))
    platform = PlatformInfo.detect()
    assert platform.interconnect == expected
    assert {name[6:] for name in platform.features if name.startswith("comms:")} == set(comms.split())
    assert nvml.calls == ["init", "shutdown"]


@pytest.mark.parametrize(("card", "hip"), [({}, None), ({"pci_bus_id": None}, None), (amd("gfx942"), "7.0")])
def test_an_interconnect_that_cannot_be_probed_is_unknown(gpus, card, hip):
    gpus(card, card, hip=hip)
    assert (Platform.get().device_count, Platform.get().interconnect) == (2, None)


@pytest.mark.parametrize(
    ("links", "topology"), [([(1, 2), (1, 3), (2, 3)], "xgmi_full"), ([(1, 2)], "xgmi_pairs"), ([], "pcie")]
)
def test_xgmi_topologies(gpus, sysfs, links, topology):
    gpus(*[amd("gfx942")] * 3, hip="7.0")
    nodes = "class/kfd/kfd/topology/nodes"
    sysfs(f"{nodes}/0/properties", "simd_count 0\nlocation_id 0\ndomain 0\n")
    for node in (1, 2, 3):
        sysfs(f"{nodes}/{node}/properties", f"simd_count 1216\nlocation_id {(0x19 + node) << 8}\ndomain 0\n")
        sysfs(f"{nodes}/{node}/io_links/0/properties", "type 2\nnode_to 0\nmax_bandwidth 32000\n")
    for a, b in links + [link[::-1] for link in links]:
        sysfs(f"{nodes}/{a}/io_links/{b}/properties", f"type 11\nnode_to {b}\nmax_bandwidth 64000\n")
    platform = PlatformInfo.detect()
    assert platform.interconnect.topology == topology
    assert not links or platform.interconnect.bandwidth_matrix[0][:2] == (0, 64)
    assert "comms:nvlink" not in platform.features


def test_host_tensors_need_no_pinning_on_the_cpu_or_when_empty():
    tensor = torch.ones(4)
    builtin_platform("cpu").register_host_tensor_for_gpu_access(tensor)
    builtin_platform("h100").register_host_tensor_for_gpu_access(torch.ones(0))
    assert builtin_platform("h100").device_visible_data_ptr(tensor) == tensor.data_ptr()
    assert not tensor.is_pinned()


@pytest.mark.parametrize("status", [0, 2])
def test_pinning_covers_the_storage_and_ends_with_it(gpus, monkeypatch, status):
    gpus({})
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: calls.append((address, size)) or status,
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    whole = torch.ones(8, 8)
    address = whole.data_ptr()
    if status:
        with pytest.raises(RuntimeError, match="Could not pin 256 bytes"):
            Platform.get().register_host_tensor_for_gpu_access(whole[1:, ::2])
    else:
        Platform.get().register_host_tensor_for_gpu_access(whole[1:, ::2])
    assert calls == [(address, 256)]
    del whole
    assert calls[1:] == ([] if status else [address])


@pytest.mark.gpu
def test_the_real_gpu_matches_torch():
    platform, properties = platform_for_device("cuda:0"), torch.cuda.get_device_properties(0)
    assert (platform.device_name, platform.sm_count) == (properties.name, properties.multi_processor_count)
    assert platform.l2_cache_size > 0
    assert "lib:triton" in platform.features
    if platform.is_nvidia:
        assert platform.max_shared_memory_per_block == properties.shared_memory_per_block_optin
        assert platform.memory_bandwidth > 0
    if platform.device_name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"):
        assert platform.peak_tflops("fp8") == 1979


@pytest.mark.gpu
def test_a_real_host_tensor_is_pinned_in_place():
    platform, tensor = platform_for_device("cuda:0"), torch.arange(1 << 20)
    address = tensor.data_ptr()
    for _ in range(2):
        platform.register_host_tensor_for_gpu_access(tensor)
    assert tensor.is_pinned() and tensor.data_ptr() == address
    assert platform.device_visible_data_ptr(tensor) != 0
    assert torch.equal(tensor.cuda().cpu(), tensor)
