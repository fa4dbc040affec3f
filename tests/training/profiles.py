"""ICC profiles, built from their published primaries (ICC.1:2001-04)."""

import struct
from itertools import product

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
# One row for each primary, adapted to D50.
SRGB = np.array([(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)])
DISPLAY_P3 = np.array([(0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)])
ADOBE_RGB = np.array([(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)])


def _fixed(numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _profile(kind, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(D50), **tags}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, kind, space, connection, b"acsp")
    return (header + _fixed(D50)).ljust(128, b"\0") + table + body


def _gamma(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(gamma * 256))


def rgb_profile(primaries, gamma=2.2):
    tags = {name + b"XYZ": b"XYZ \0\0\0\0" + _fixed(row) for name, row in zip((b"r", b"g", b"b"), primaries)}
    return _profile(b"mntr", b"RGB ", b"XYZ ", tags | {name + b"TRC": _gamma(gamma) for name in (b"r", b"g", b"b")})


def grey_profile(gamma):
    return _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _gamma(gamma)})


def grey_ink_profile():
    """A press on which cyan, magenta and yellow all print L* = 60 grey, and black prints black."""
    corners = [(0 if k else 153 if c or m or y else 255, 128, 128) for c, m, y, k in product((0, 1), repeat=4)]
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(np.eye(3).flat) + ramp * 4
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table + bytes(np.ravel(corners).tolist()) + ramp * 3})


def srgb_encoded(linear):
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)
