"""Find which kinds of GPU a job could use, without initialising CUDA."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from opcache.host.deadline import within
from opcache.model.target import is_amd, is_gpu

KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvhost-gpu")
AMD_DEVICES = ("/dev/kfd", "/dev/dxg")  # WSL has /dev/dxg, and no KFD topology
_NVML_SECONDS = 60  # a GPU in a bad state blocks NVML for good
_NO_PERMISSION, _GPU_IS_LOST = 4, 15


class _Device(NamedTuple):
    uuid: str
    kind: str
    error: int  # NVML's error code, or 0


def visible(amd: bool) -> tuple[str, ...] | None:
    """Return the kinds of GPU, or None if some cannot be identified. If visibility is unclear, all are listed."""
    if cuda_is_up():
        cuda = sys.modules["torch.cuda"]
        devices = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
        if not amd:
            return tuple(sorted({f"{device.major}.{device.minor}" for device in devices}))
        if all(hasattr(device, "gcnArchName") for device in devices):
            return tuple(sorted({device.gcnArchName.partition(":")[0] for device in devices}))
    if amd:
        return _amd()
    entries = _visible_entries()
    if entries == []:
        return ()
    try:
        return _kinds(_selected(within(_NVML_SECONDS, _nvml), entries))
    except (OSError, AttributeError):
        return None if any(map(os.path.exists, _NVIDIA_DEVICES)) else ()


def cuda_is_up() -> bool:
    # Use getattr, because torch.cuda may still be importing.
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def order_hint(gpus: Sequence[str] | None) -> str | None:
    """Return advice if several kinds of GPU count only because CUDA's numbering of them is unknown."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not gpus or len(gpus) < 2 or is_amd(gpus[0]) or not listed[:1].isdigit() or _by_bus() or cuda_is_up():
        return None
    return (
        f"CUDA_VISIBLE_DEVICES={listed} may mean any of this node's GPUs, since CUDA numbers the fastest first. "
        "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the GPUs by UUID, and only those count"
    )


def _nvml() -> list[_Device]:
    """Return the GPUs that this process may open, in the order of the PCI bus."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    if nvml.nvmlInit_v2():
        raise OSError("NVML did not start")
    try:
        total, found = ctypes.c_uint(), []
        if nvml.nvmlDeviceGetCount_v2(ctypes.byref(total)):
            raise OSError("NVML did not count the GPUs")
        for index in range(total.value):
            device, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
            uuid = ctypes.create_string_buffer(96)
            error = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            if error == _NO_PERMISSION:
                continue  # a cgroup keeps this GPU for another job
            error = error or nvml.nvmlDeviceGetUUID(device, uuid, len(uuid))
            error = error or nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor))
            found.append(_Device(uuid.value.decode(), f"{major.value}.{minor.value}", error))
        return found
    finally:
        nvml.nvmlShutdown()


def _selected(devices: list[_Device], entries: list[str] | None) -> list[_Device]:
    """Return the devices that these entries of CUDA_VISIBLE_DEVICES may mean."""
    if entries is None:
        return devices
    # A bare index is NVML's only if CUDA numbers by the bus too, and it may or may not count a GPU that has failed.
    numbered_alike = _by_bus() and not any(device.error for device in devices)
    chosen = []
    for entry in entries:
        if not entry.isdecimal():
            chosen += [device for device in devices if device.uuid.startswith(entry)] or devices
        elif int(entry) < len(devices):
            chosen += [devices[int(entry)]] if numbered_alike else devices
        else:
            # CUDA stops at an index that is too high. Under MIG or MPS, though, NVML may count other devices than it.
            return chosen or devices
    return chosen


def _visible_entries() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES before the first that is invalid, or None if it is not set."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    entries = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        valid = re.match(r"\+?([0-9]{1,9})|(?:GPU|MIG)-.*", entry)  # CUDA reads `1gpu` as 1
        if valid is None:
            break
        entries.append(valid[1] or entry)
    return entries


def _by_bus() -> bool:
    return os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def _kinds(devices: list[_Device]) -> tuple[str, ...] | None:
    """Return the kinds of these GPUs, or None if that is unknown. No code runs on one that has fallen off the bus."""
    alive = [device for device in devices if device.error != _GPU_IS_LOST]
    if any(device.error for device in alive) or (devices and not alive):
        return None
    return tuple(sorted({device.kind for device in alive}))


def _amd() -> tuple[str, ...] | None:
    versions = set()
    forced = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").split(".")
    for path in glob.glob(f"{KFD_NODES}/*/properties"):
        try:
            with open(path) as lines:
                version = int(dict(line.split()[:2] for line in lines).get("gfx_target_version", 0))
        except (OSError, ValueError):
            continue  # this GPU belongs to another job
        if version:  # a CPU has 0
            versions.add((version // 10000, version // 100 % 100, version % 100))
    has_some = bool(versions) or any(map(os.path.exists, AMD_DEVICES))
    if has_some and len(forced) == 3 and all(map(str.isdigit, forced)):
        versions = {(int(forced[0]), int(forced[1]), int(forced[2]))}
    if has_some and not versions:
        # torch builds for the GPUs in this variable. If it names just one, that build is what torch would load.
        named = os.environ.get("PYTORCH_ROCM_ARCH", "").strip()
        return (named,) if is_amd(named) and is_gpu(named) else None
    return tuple(sorted(f"gfx{major}{minor:x}{step:x}" for major, minor, step in versions))
