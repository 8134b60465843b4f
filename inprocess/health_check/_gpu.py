"""What NVML says of this rank's GPU."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from inprocess._text.values import whole_number
from inprocess.exception import HealthCheckError

_FIRST_DRIVER_WITH_RECOVERY, _DRAIN_AND_RESET = 570, 4
_ACTIONS = {
    1: "a reset",
    2: "a reboot",
    3: "its peer traffic drained",
    4: "a drain and a reset",
    5: "its IMEX domain recovered",
    6: "a reset of its PCIe bus",
    7: "a reboot of the system",
}


class NeedsDrain(HealthCheckError):
    """The GPU may finish the work that it has, but is to be given no other."""


class Gpu:
    """Asks NVML. `seen` names the devices and links that were up, whose absence is a finding."""

    def __init__(self, seen: set[str], index: int | None = None) -> None:
        self._seen, self._index = seen, index
        self._uuid: str | None = None
        self._open = False
        self.has_library = True
        self.start_error: str | None = None
        """Why NVML does not start, if that is not for want of a driver."""

    def follow_torch(self) -> None:
        """Takes the GPU that torch uses. For the function's thread, whose current device counts."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            from inprocess._torch import cuda

            if (index := cuda.own_device() if self._index is None else self._index) is not None:
                self._uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"

    def check_recovery(self) -> str | None:
        import pynvml

        with self._device() as device:
            if device is None:
                return self.start_error
            driver = pynvml.nvmlSystemGetDriverVersion()
            if int(driver.partition(".")[0]) < _FIRST_DRIVER_WITH_RECOVERY:
                return f"{self._uuid} answers; driver {driver} reports no recovery action"
            fields = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
            field = pynvml.nvmlDeviceGetFieldValues(device, fields)[0]
            if field.nvmlReturn == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return f"{self._uuid} answers, and reports no recovery action"
            if field.nvmlReturn:
                raise pynvml.NVMLError(field.nvmlReturn)
            if action := field.value.uiVal:
                needs = _ACTIONS.get(action, "recovery")
                kind = NeedsDrain if action == _DRAIN_AND_RESET else HealthCheckError
                raise kind(f"{self._uuid} needs {needs} (recovery action {action})")
            return f"{self._uuid} needs no recovery"

    def check_links(self) -> str | None:
        with self._device() as device:
            if device is None:
                return self.start_error
            prefix = f"NVLink of {self._uuid}: "
            up = {f"{prefix}{link}" for link in _links_up(device)}
        if down := sorted(name for name in self._seen - up if name.startswith(prefix)):
            numbers = ", ".join(name.removeprefix(prefix) for name in down)
            raise HealthCheckError(f"NVLink {numbers} of {self._uuid} went down")
        self._seen |= up
        return f"{len(up)} NVLinks are up" if up else None

    def pci_address(self) -> str | None:
        import pynvml

        with self._device() as device:
            if device is None:
                return None
            pci = pynvml.nvmlDeviceGetPciInfo(device)
            return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"

    def close(self) -> None:
        import pynvml

        if self._open:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    @contextlib.contextmanager
    def _device(self) -> Iterator[Any]:
        import pynvml

        try:
            yield self._handle() if self._start() else None
        except pynvml.NVMLError_GpuIsLost:
            raise HealthCheckError(f"{self._uuid or 'the GPU'} has fallen off the bus") from None

    def _start(self) -> bool:
        import pynvml

        if not self._open:
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                if self._known():
                    raise
                self.has_library = error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
                absent = not self.has_library or error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
                self.start_error = (
                    None if absent and not self._uuid else f"NVML does not start: {error}"
                )
                return False
            self._open, self.start_error = True, None
        return True

    def _known(self) -> str | None:
        return min((name for name in self._seen if name.startswith("GPU-")), default=None)

    def _handle(self) -> Any:
        import pynvml

        self._uuid = self._uuid or self._known() or _guess(self._index)
        if self._uuid is None:
            return None
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except pynvml.NVMLError_NotFound:
            if self._uuid in self._seen:
                raise HealthCheckError(f"{self._uuid} is gone") from None
            return None
        self._seen -= {name for name in self._seen if name.startswith("GPU-")} - {self._uuid}
        self._seen.add(self._uuid)
        return handle


def _guess(index: int | None) -> str | None:
    """Before CUDA is in use: the visible device that `LOCAL_RANK` names."""
    import pynvml

    def uuid_at(position: int) -> str:
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(position)))

    count = pynvml.nvmlDeviceGetCount()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    if not (visible := listed.replace(",", " ").split()):
        return None
    index = (whole_number(os.environ, "LOCAL_RANK") or 0) if index is None else index
    if (name := visible[index % len(visible)]).isdecimal():
        return uuid_at(int(name)) if int(name) < count else None
    for position in range(count):  # CUDA takes any prefix of a UUID.
        with contextlib.suppress(pynvml.NVMLError):  # It may be another rank's GPU that is lost.
            if (uuid := uuid_at(position)).startswith(name):
                return uuid
    return None


def _links_up(device: Any) -> Iterator[int]:
    import pynvml

    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):
            if pynvml.nvmlDeviceGetNvLinkState(device, link):
                yield link
