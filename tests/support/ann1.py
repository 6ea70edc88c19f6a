"""An ANN1 reader that shares nothing with fetchd: only the format's description."""

import math
import struct

import numpy as np

SEPARATOR = bytes([0x0A, 0x2D, 0x2D, 0x0A])


def read_ann1(path):
    """Name to array, in the file's order."""
    with open(path, "rb") as file:

        def number():
            return struct.unpack("<I", file.read(4))[0]

        assert file.read(4) == b"ANN1"
        count = number()
        assert file.read(4) == SEPARATOR
        arrays = {}
        for _ in range(count):
            name = file.read(number()).decode()
            shape = [number() for _ in range(number())]
            assert len(shape) <= 4
            assert number() == math.prod(shape)
            arrays[name] = np.frombuffer(file.read(4 * math.prod(shape)), "<f4").reshape(shape)
            assert file.read(4) == SEPARATOR
        assert file.read() == b""
    return arrays
