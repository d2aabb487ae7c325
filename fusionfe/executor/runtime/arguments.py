"""A kernel's arguments in the form that a launch takes them: an array of pointers, one to each value."""

import ctypes
import struct


class ArgumentBuffer:
    """`struct.pack_into(prefix + parameters, values, 0, ...)` fills it in. `pointers` skip the prefix."""

    def __init__(self, parameters: str, prefix: str = "") -> None:
        self.values = (ctypes.c_uint64 * (struct.calcsize(prefix + "P") // 8 + len(parameters)))()
        offsets = [
            struct.calcsize(prefix + parameters[: i + 1]) - struct.calcsize(p)
            for i, p in enumerate(parameters)
        ]
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(parameters))(*(first + offset for offset in offsets))
