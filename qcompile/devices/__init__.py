"""Where a library runs: in this process, under QEMU, or on a board.

with open_device("qemu:cortex-a53") as device:
    outputs = device.load("model.so", threads=2).run({"input": x})
"""

from qcompile.devices.device import Device, LoadedModel, Peak
from qcompile.devices.local import Local
from qcompile.devices.qemu import Qemu
from qcompile.devices.rpc import Rpc
from qcompile.devices.samples import random_inputs
from qcompile.devices.ssh import Ssh
from qcompile.devices.streams import CallStream
from qcompile.errors import DeviceError

__all__ = [
    "CallStream",
    "Device",
    "DeviceError",
    "LoadedModel",
    "Local",
    "Peak",
    "open_device",
    "random_inputs",
]


def open_device(name: str, timeout: float | None = None) -> Device:
    """The device of that name, which is first reached when it loads a library.

    Another process or machine that takes over `timeout` seconds to answer raises `DeviceError`.
    With or without it, so does a board that stops sending heartbeats.
    """
    if name == "local":
        return Local()
    if name.startswith("qemu:"):
        return Qemu(name, timeout)
    if name.startswith("ssh://"):
        return Ssh(name, timeout)
    if name.startswith("rpc://"):
        return Rpc(name, timeout)
    raise DeviceError(
        f"unknown device {name!r}; expected local, qemu:CPU, ssh://USER@HOST:PORT or "
        "rpc://TRACKER:PORT/KEY"
    )
