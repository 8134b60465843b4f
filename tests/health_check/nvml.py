"""Stands in for libnvidia-ml, beneath the real nvidia-ml-py, whose calls and errors so apply."""

import ctypes
import dataclasses
import functools
import threading

import pynvml


@dataclasses.dataclass
class Device:
    uuid: str
    bus: int = 0x1B
    action: int = 0
    links: list = dataclasses.field(default_factory=lambda: [1, 1, 0])
    error: int = 0
    field_error: int = 0


def _of_device(method):
    @functools.wraps(method)
    def call(self, handle, *arguments):
        self.gate.wait()
        device = self.devices[ctypes.cast(handle, ctypes.c_void_p).value - 1]
        return device.error or method(self, device, *arguments) or 0

    return call


class Library:
    def __init__(self, patch, count=2, driver="570.86.10"):
        self.devices = [Device(f"GPU-{index}{index}aa") for index in range(count)]
        self.driver, self.init_error, self.users = driver, 0, 0
        self.gate = threading.Event()
        self.gate.set()
        patch.setattr(pynvml, "nvmlLib", self)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def nvmlInitWithFlags(self, flags):
        self.users += not self.init_error
        return self.init_error

    def nvmlShutdown(self):
        self.users -= 1
        return 0

    def nvmlErrorString(self, code):
        return b"an error"

    def nvmlSystemGetDriverVersion(self, buffer, size):
        buffer.value = self.driver.encode()
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.devices)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1
        return self.devices[index.value].error

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        known = [device.uuid.encode() for device in self.devices]
        if uuid.value not in known:
            return pynvml.NVML_ERROR_NOT_FOUND
        return self.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(known.index(uuid.value)), handle)

    @_of_device
    def nvmlDeviceGetUUID(self, device, buffer, size):
        buffer.value = device.uuid.encode()

    @_of_device
    def nvmlDeviceGetPciInfo_v3(self, device, info):
        info._obj.bus = device.bus

    @_of_device
    def nvmlDeviceGetFieldValues(self, device, count, values):
        field = values._obj[0]
        assert field.fieldId == 230
        field.nvmlReturn, field.value.uiVal = device.field_error, device.action

    @_of_device
    def nvmlDeviceGetNvLinkState(self, device, link, active):
        if link >= len(device.links):
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        active._obj.value = device.links[link]
        return 0
