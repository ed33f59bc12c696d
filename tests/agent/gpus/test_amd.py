"""AMD GPUs from sysfs, and hosts with both vendors."""

import os

import pytest

from benchfleet_proto.topology import Gpu
from benchfleet_proto.units import GIB, MIB
from tests.support.waiting import eventually

PCIE, XGMI = 2, 11
CARD = "sys/bus/pci/devices/0000:63:00.0"
STRIX_HALO = {"gfx_target_version": 110501, "simd_count": 80, "simd_per_cu": 2}
DESKTOP_GRAPHICS = {"gfx_target_version": 100306, "simd_count": 4, "simd_per_cu": 2}


async def test_a_card_is_described_in_full(machine):
    machine.kfd(0, cpu_cores_count=64, simd_count=0)
    slot = {"max_link_speed": "16.0 GT/s PCIe", "current_link_width": 8, "max_link_width": 16}
    machine.pci("0000:61:00.0", "0x1002", kind="0x060400", **slot)
    files = {"product_name": "Instinct MI210", "numa_node": 1, "current_link_width": 16, "gpu_metrics": b"x\0\1\3"}
    machine.amd(2, 0x63, above="pci0000:00/0000:61:00.0", files=files, unique_id=0xABC)
    machine.write("sys/devices/system/node/node1", cpulist="8-15")
    machine.write("sys/module/amdgpu", version="6.10.5")
    assert (await machine.open()).topology.gpus == (
        Gpu(
            index=0,
            vendor="amd",
            model="Instinct MI210",
            uuid="GPU-0000000000000abc",
            memory=64 * GIB,
            pci="0000:63:00.0",
            numa=1,
            cpus="8-15",
            pcie_generation=4,
            pcie_width=8,
            pcie_max_width=16,
            architecture="gfx90a",
            driver="6.10.5",
        ),
    )


async def test_the_name_comes_from_libdrm_or_else_the_architecture(machine):
    machine.amd(1, 0x03, files={"revision": "0xc8"}, device_id=0x744C, unique_id=0)
    machine.amd(2, 0x04, files={"revision": "0x01"}, device_id=0x744C, gfx_target_version=110000)
    machine.write("usr/share/libdrm", **{"amdgpu.ids": "744C,\tCC,\tRadeon Small\n744C,\tC8,\tRadeon Large\n"})
    gpus = (await machine.open()).topology.gpus
    assert [(gpu.model, gpu.uuid) for gpu in gpus] == [("Radeon Large", None), ("gfx1100", None)]


async def test_hip_numbers_follow_kfd_and_close_up_over_gpus_that_are_denied(machine):
    for node, bus in [(2, 0x63), (3, 0x43), (4, 0x44), (10, 0x03)]:
        machine.amd(node, bus)
    machine.write("sys/class/kfd/kfd/topology/nodes/3", properties=None)
    machine.write("dev/dri", renderD132=None)
    monitor = await machine.open()
    assert [(gpu.index, gpu.pci) for gpu in monitor.topology.gpus] == [(0, "0000:63:00.0"), (1, "0000:03:00.0")]
    environment = monitor.environment([1])
    assert [environment[f"{name}_VISIBLE_DEVICES"] for name in ("ROCR", "HIP", "CUDA")] == [None, "1", "1"]


async def test_xgmi_links_rank_by_weight_and_then_bandwidth(machine):
    machine.kfd(0, cpu_cores_count=8)
    machine.kfd(1, cpu_cores_count=8)
    links = [(0, PCIE, 20, 0), (3, XGMI, 15, 200000), (4, XGMI, 15, 50000), (5, XGMI, 30, 0), (7, PCIE, 72, 0)]
    machine.amd(2, 2, links=links, hive_id=5, p2p_links_count=1)
    for node in (3, 4, 5, 6):
        machine.amd(node, node, hive_id=5)
    for node in (7, 8):
        machine.amd(node, node, links=[(1, PCIE, 20, 0)], hive_id=6)
    topology = (await machine.open()).topology
    assert topology.links[0] == ("X", "XGMI4", "XGMI3", "XGMI2", "XGMI1", "SYS", "SYS")
    assert topology.no_peer_access == ((0, 6),)


async def test_without_xgmi_the_pci_tree_ranks_the_links(machine):
    switch = "pci0000:00/0000:00:01.0/0000:01:00.0"
    places = [
        f"{switch}/0000:02:01.0/0000:08:00.0/0000:09:00.0",
        f"{switch}/0000:02:02.0",
        f"{switch}/0000:02:03.0/0000:05:00.0/0000:06:01.0",
        "pci0000:00/0000:00:02.0",
        "pci0000:40/0000:40:01.0",
        "pci0000:80/0000:80:01.0",
    ]
    machine.pci("0000:08:00.0", "0x1002", above=f"{switch}/0000:02:01.0", kind="0x060400")
    machine.pci("0000:09:00.0", "0x1002", above=f"{switch}/0000:02:01.0/0000:08:00.0", kind="0x060400")
    for node, above in enumerate(places):
        machine.amd(node, 0x10 + node, above=above, files={"numa_node": node // 5}, hive_id=0)
    assert (await machine.open()).topology.links[0] == ("X", "PIX", "PXB", "PHB", "NODE", "SYS")


async def test_partitions_share_an_address_and_a_uuid_and_split_the_memory(machine):
    for function in range(4):
        machine.amd(2 + function, 0x63, function, unique_id=7, gfx_target_version=90402)
    machine.pci("0000:63:00.1", "0x1002", kind="0x040300")
    machine.write("sys/class/kfd/kfd/topology/nodes/2/mem_banks/0", properties=f"heap_type 1\nsize_in_bytes {GIB}")
    gpus = (await machine.open("GPU-0000000000000007")).topology.gpus
    assert [(gpu.pci, gpu.memory // GIB) for gpu in gpus] == [("0000:63:00.0", size) for size in (1, 16, 16, 16)]


@pytest.mark.parametrize(
    ("vram", "gtt", "available", "memory", "unified"),
    [(0.5, 62, 120, 62, True), (0.5, 124, 118, 118, True), (96, 16, 28, 96, False), (32, 100, 90, 90, True)],
)
async def test_strix_halo_has_the_larger_pool_and_never_the_sum(machine, vram, gtt, available, memory, unified):
    sizes = {"mem_info_vram_total": int(vram * GIB), "mem_info_gtt_total": gtt * GIB}
    machine.amd(1, 0x63, files=sizes, **STRIX_HALO)
    machine.free_memory(available)
    (gpu,) = (await machine.open()).topology.gpus
    assert (gpu.architecture, gpu.memory, gpu.unified) == ("gfx1151", memory * GIB, unified)


@pytest.mark.parametrize("signs", [{"cpu_cores_count": 4}, {"files": {"gpu_metrics": b"x\0\3\0"}}])
async def test_older_and_newer_apus_are_known_by_other_signs(machine, signs):
    machine.amd(0, 0x63, gfx_target_version=130001, **signs)
    assert (await machine.open()).topology.gpus[0].unified


async def test_a_cpus_own_graphics_is_used_only_alone_or_by_name(machine):
    machine.amd(1, 0x63, **DESKTOP_GRAPHICS)
    assert len((await machine.open()).topology.gpus) == 1
    machine.amd(2, 0x03)
    monitor = await machine.open()
    assert [gpu.index for gpu in monitor.topology.gpus] == [1]
    assert monitor.environment([1])["HIP_VISIBLE_DEVICES"] == "1"
    assert len((await machine.open("0,1")).topology.gpus) == 2


async def test_on_a_mixed_host_a_job_sees_nothing_of_the_other_vendor(machine, monkeypatch):
    machine.nvidia(2)
    machine.amd(1, 0x63, **STRIX_HALO)
    monkeypatch.setenv("FAKE_VULKAN", "00631b631a")
    monitor = await machine.open()
    assert [gpu.vendor for gpu in monitor.topology.gpus] == ["nvidia", "nvidia", "amd"]
    assert monitor.topology.no_peer_access == ((0, 2), (1, 2))
    seen = [
        [monitor.environment(gpus)[f"{name}_VISIBLE_DEVICES"] for name in ("CUDA", "HIP", "GGML_VK")]
        for gpus in ([0, 1], [2], [])
    ]
    assert seen == [["0,1", "", "4,2"], ["", "0", "1"], ["", "", ""]]


@pytest.mark.parametrize(("listed", "numbers"), [("", ["1", "0"]), ("00", ["1", "0"]), ("0063", ["1", ""])])
async def test_vulkan_goes_by_pci_order_only_if_it_lists_no_gpu(machine, monkeypatch, listed, numbers):
    machine.amd(1, 0x63)
    monkeypatch.setenv("FAKE_VULKAN", listed)
    assert (await machine.open()).environment([0])["GGML_VK_VISIBLE_DEVICES"] is None
    machine.amd(2, 0x03)
    monitor = await machine.open()
    assert [monitor.environment([gpu])["GGML_VK_VISIBLE_DEVICES"] for gpu in (0, 1)] == numbers


@pytest.mark.parametrize(("driver", "problem"), [("amdgpu", "add the user"), (None, "dmesg"), ("radeon", None)])
async def test_an_unusable_gpu_is_a_problem_unless_it_is_beside_a_working_one(machine, driver, problem):
    machine.pci("0000:63:00.0", "0x1002", driver, kind="0x120000")
    found = (await machine.open()).driver_problem
    assert problem in found if problem else found is None
    machine.nvidia()
    assert (await machine.open()).driver_problem is None


async def test_jobs_do_not_fall_back_to_a_cpus_graphics_when_nvidias_driver_fails(machine):
    machine.amd(1, 0x63, **DESKTOP_GRAPHICS)
    machine.pci("0000:01:00.0", "0x10de")
    assert "NVIDIA GPU at 0000:01:00.0" in (await machine.open()).driver_problem


async def test_a_rocm_program_is_foreign_only_where_it_computes(machine):
    for node in (1, 2, 3):
        machine.amd(node, node)
    machine.ours.add(50)
    monitor = await machine.watched()
    machine.write("sys/class/kfd/kfd/proc/50", vram_1003=GIB)
    machine.write("sys/class/kfd/kfd/proc/77", vram_1001=4096, vram_1002=MIB, vram_1003=0)
    machine.write("sys/class/kfd/kfd/proc/77/queues/0", gpuid=1002)
    await eventually(lambda: monitor.foreign)
    assert monitor.foreign == (1,)


@pytest.mark.parametrize(("graphics", "compute", "foreign"), [(10, 9000, (0,)), (9000, 10, ())])
async def test_a_vulkan_program_is_foreign_and_a_desktop_is_not(machine, graphics, compute, foreign):
    machine.amd(1, 0x63, files={"mem_info_gtt_used": 9 * GIB}, **STRIX_HALO)
    machine.amd(2, 0x03, files={"mem_info_vram_used": GIB})
    usage = f"drm-memory-gtt: \t9000000 KiB\ndrm-engine-gfx:\t{graphics} ns\ndrm-engine-compute:\t{compute} ns\n"
    machine.write("proc/77/fdinfo", **{"5": f"drm-driver:\tamdgpu\ndrm-pdev:\t0000:63:00.0\n{usage}"})
    machine.write("proc/77/fd")
    os.symlink("/dev/dri/renderD129", machine.root / "proc/77/fd/5")
    monitor = await machine.watched()
    assert monitor.foreign == foreign
    machine.write("proc/77/fdinfo", **{"5": None})
    await eventually(lambda: not monitor.foreign)


async def test_ecc_errors_and_a_lost_card_are_evidence(machine):
    machine.amd(1, 0x63, files={"config": b"\x02\x10"})
    machine.write(f"{CARD}/ras", umc_err_count="ue: 1\nce: 0\n")
    monitor = await machine.open()
    mark = monitor.mark([0])

    async def rules():
        return [item.rule for item in await monitor.evidence([0], mark)]

    machine.write(f"{CARD}/ras", umc_err_count="ue: 1\nce: 70\n")
    assert await rules() == []
    machine.write(f"{CARD}/ras", umc_err_count="ue: 2\nce: 70\n")
    assert await rules() == ["host.ecc"]
    machine.write(CARD, config=b"\xff\xff")
    assert await rules() == ["host.gpu.lost"]
    (machine.root / CARD).unlink()
    assert await rules() == ["host.gpu.lost"]
    assert monitor.faults == {0: "the GPU has left the PCI bus"}


async def test_a_sleeping_card_is_not_lost(machine):
    machine.amd(1, 0x63, files={"config": b"\xff\xff"})
    machine.write(f"{CARD}/power", runtime_status="suspended")
    assert (await machine.open()).faults == {}
