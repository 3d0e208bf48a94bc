"""What PyTorch does not offer of CUDA: checked calls of the driver, and work beside a capture.

This module is also imported where there is no cuda-bindings, so it imports that only when called.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from sonic.core.device import compute_capability

T = TypeVar("T")


def has_driver() -> bool:
    """Says whether NVIDIA's driver is installed, whether or not it shows a GPU."""
    try:
        from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return False
    return True


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """Takes the result of a call of the driver, and returns its first output, if it has one.

    It raises RuntimeError if the call failed, saying what the caller was `doing`.
    """
    status, *outputs = result
    if status:
        from cuda.bindings import driver

        _, text = driver.cuGetErrorString(driver.CUresult(status))
        raise RuntimeError(f"CUDA error {int(status)} while {doing}: {(text or b'').decode()}")
    return outputs[0] if outputs else None


@functools.cache
def entry_point(name: str, cuda_version: int) -> Callable[..., int]:
    """Gives a function of the driver itself, bypassing its wrapper in cuda-bindings.

    It has the signature of `cuda_version`, such as 12000 for CUDA 12.0, and returns the status.
    """
    from cuda.bindings import driver

    address = checked(driver.cuGetProcAddress(name.encode(), cuda_version, 0), f"finding {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def architecture_of(device: torch.device) -> str | None:
    """Names a device's architecture, such as "sm_90", or gives None if it is not NVIDIA's."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def capability_of(device: torch.device) -> int:
    """Gives a device's compute capability, such as 90, or 0 if it is not an NVIDIA GPU."""
    return compute_capability(architecture_of(device))


def has_dependent_launch(device: torch.device) -> bool:
    """Says whether a kernel can start before the one ahead of it ends (PDL), as from Hopper on."""
    return capability_of(device) >= 90


def launch_directly(kernel: Any, programs: int, device_index: int, *arguments: object) -> None:
    """Launches a kernel that Triton has compiled and run, with addresses in place of tensors.

    Triton's usual way in takes several times longer on the host than a small copy does.
    """
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    hooks = (None, None, None)
    kernel.run(programs, 1, 1, stream, kernel.function, kernel.packed_metadata, *hooks, *arguments)


def run_outside_capture(device: torch.device, prepare: Callable[[], T]) -> T:
    """Runs one-off preparation to its end, even in the middle of a CUDA graph capture.

    It gets a thread and a stream of its own, since graphs claim whatever their thread or stream
    allocates and reuse that memory. What it makes is then ready for any stream.
    """
    if device.type != "cuda":
        return prepare()

    def on_own_stream() -> T:
        torch.cuda.set_device(device)
        if torch.version.hip is None:
            from cuda.bindings import driver

            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(driver.cuThreadExchangeStreamCaptureMode(relaxed), "stepping out of a capture")
        # torch hands out streams in rotation, and callers seldom capture on a high-priority one.
        stream = torch.cuda.Stream(priority=-1)
        with torch.cuda.stream(stream):
            result = prepare()
        stream.synchronize()
        return result

    return start_thread("sonic-prepare", on_own_stream).result()


def prepared(device: torch.device, prepare: Callable[[], T]) -> T:
    """Makes, at its first use, something that any stream or CUDA graph may read from then on."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return run_outside_capture(device, prepare)
    result = prepare()
    torch.cuda.current_stream(device).synchronize()
    return result


def start_thread(name: str, work: Callable[[], T], *, daemon: bool | None = None) -> Future[T]:
    """Runs `work` on a new thread. An executor would refuse once the main thread has returned."""
    outcome: Future[T] = Future()

    def report() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 (raised again in the caller's thread)
            outcome.set_exception(error)

    threading.Thread(target=report, name=name, daemon=daemon).start()
    return outcome
