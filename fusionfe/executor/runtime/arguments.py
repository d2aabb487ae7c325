"""A kernel's arguments in the form that a launch takes them: an array of pointers, one to each value."""

import ctypes
import struct


class ArgumentBuffer:
    """`struct.pack_into(parameters, values, 0, ...)` fills it in, and `address` is that of the pointers."""

    def __init__(self, parameters: str) -> None:
        self.values = (ctypes.c_uint64 * len(parameters))()
        offsets = [
            struct.calcsize(parameters[: i + 1]) - struct.calcsize(p) for i, p in enumerate(parameters)
        ]
        first = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * len(parameters))(*(first + offset for offset in offsets))
        self.address = ctypes.addressof(self._pointers)
