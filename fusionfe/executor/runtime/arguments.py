"""A kernel's arguments in the form that a launch takes them: an array of pointers, one to each value."""

import ctypes
import struct


def struct_format(parameters: str) -> str:
    """A tensor map has 128 bytes. The launch copies them, so here they need only a word's alignment."""
    return parameters.replace("T", "0Q128s")


class ArgumentBuffer:
    """`struct.pack_into` fills in `values`: the prefix, then the parameters. `pointers` skip the prefix."""

    def __init__(self, parameters: str, prefix: str = "") -> None:
        self.values = (ctypes.c_uint64 * (struct.calcsize(prefix + struct_format(parameters) + "P") // 8))()
        offsets = [
            struct.calcsize(prefix + struct_format(parameters[: i + 1])) - struct.calcsize(struct_format(p))
            for i, p in enumerate(parameters)
        ]
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(parameters))(*(first + offset for offset in offsets))
