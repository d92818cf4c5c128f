"""The GPUDirect Storage route with the real kvikio, over a stand-in driver. Without one, kvikio can hang."""

import ctypes
import os
import subprocess

import pytest

import ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import ROOT, damage_page, regions, run_python
from tests.support.gpu import SimulatedGpu
from ucm.transfer.executors.portable import DeviceMemory


def test_loads_through_kvikio(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    source = ROOT / "tests/support/libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True)
    script = f"from pathlib import Path; import {__name__} as test; test.scenario(Path.cwd())"
    environment = {"KVIKIO_COMPAT_MODE": "ON", "LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert run_python(script, cwd=tmp_path, **environment).strip() == "finished"


def scenario(scratch):
    driver = ctypes.CDLL(scratch / "libcuda.so.1")
    bytes_to_device = ctypes.c_long.in_dll(driver, "test_bytes_to_device")

    SimulatedGpu(0).install(patch := pytest.MonkeyPatch())
    make_memory = DeviceMemory.__init__

    def make_known_to_the_driver(memory, size_bytes, device):
        make_memory(memory, size_bytes, device)
        driver.test_add_device_range(ctypes.c_size_t(memory.address), ctypes.c_size_t(size_bytes))

    patch.setattr(DeviceMemory, "__init__", make_known_to_the_driver)
    with ucm.open(disk_path=scratch / "large", disk_size="512MiB", gds="on") as store:
        engine = Engine(store, spec_with(kv_heads=16))
        assert engine.save(keys := engine.keys(20)) == engine.load(keys) == 20
        assert engine.load(keys[15:]) == 5  # their trailers lie far before them
        assert bytes_to_device.value >= 25 * engine.spec.block_bytes
    bytes_to_device.value = 0
    with ucm.open(disk_path=(folder := scratch / "store"), disk_size="64MiB", gds="on") as store:
        engine = Engine(store)
        assert engine.save(keys := engine.keys(60)) == engine.load(keys) == 60
        assert bytes_to_device.value >= 60 * SPEC.block_bytes
        assert "through kvikio" in store.stats().io_paths["cuda:0"]

        os.truncate(regions(folder)[0], 8192 + 4 * 60 * 4112 - 100)  # into the last of all cells
        assert engine.load(keys) == 59
        damage_page(folder, engine.right_page(keys[40], layer=1))
        assert engine.load(keys) == 40

        ctypes.c_int.in_dll(driver, "test_copies_fail").value = 1
        assert engine.load(keys) == 40
        assert "pinned host memory, because kvikio failed" in store.stats().io_paths["cuda:0"]
    print("finished")
