"""Print the PCI address of each Vulkan device, in Vulkan's own order, or `-` for one that has none.

It runs as a script, so that graphics drivers are never loaded into the agent.
"""

import ctypes
from ctypes import Structure, byref, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

_VULKAN_1_1 = 1 << 22 | 1 << 12
_INSTANCE_INFO, _PROPERTIES_2, _PCI_BUS_INFO = 1, 1000059001, 1000212000
_UNSET = 0xFFFFFFFF


class _Chained(Structure):
    _fields_: ClassVar[Any] = (("kind", c_uint32), ("next", c_void_p))


class _Application(_Chained):
    _fields_ = (
        ("name", c_void_p),
        ("version", c_uint32),
        ("engine", c_void_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    )


class _Instance(_Chained):
    _fields_ = (("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_uint64 * 4))


class _Properties(_Chained):
    _fields_ = (("unread", c_uint64 * 256),)


class _PciBus(_Chained):
    _fields_ = (("domain", c_uint32), ("bus", c_uint32), ("device", c_uint32), ("function", c_uint32))


def addresses() -> list[str]:
    library = ctypes.CDLL("libvulkan.so.1")
    application = _Application(api_version=_VULKAN_1_1)
    request = _Instance(_INSTANCE_INFO, application=ctypes.addressof(application))
    instance, count = c_void_p(), c_uint32()
    if library.vkCreateInstance(byref(request), None, byref(instance)):
        return []
    library.vkEnumeratePhysicalDevices(instance, byref(count), None)
    devices = (c_void_p * count.value)()
    library.vkEnumeratePhysicalDevices(instance, byref(count), devices)
    found = []
    for device in devices[: count.value]:
        pci = _PciBus(_PCI_BUS_INFO, domain=_UNSET)
        properties = _Properties(_PROPERTIES_2, ctypes.addressof(pci))
        library.vkGetPhysicalDeviceProperties2(c_void_p(device), byref(properties))
        found.append("-" if pci.domain == _UNSET else f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.{pci.function}")
    return found


if __name__ == "__main__":
    print(*addresses())
