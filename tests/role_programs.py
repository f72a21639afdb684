"""Small programs with roles, and what tests of them share."""

import functools
import struct
import zlib

import numpy as np

import bbrt
from bbrt import f32

SECOND = 10**9
a, b, c = bbrt.Role("a"), bbrt.Role("b"), bbrt.Role("c")


def parts_of(function, *types, **options):
    return bbrt.partition(bbrt.trace(function, *types), **options)


def of_kind(kind, events):
    return [event for event in events if isinstance(event, kind)]


def resealed(data):
    """A changed message with its checksum made right."""
    return bytes(data[:8]) + struct.pack("<I", zlib.crc32(data[12:])) + bytes(data[12:])


def summing(x):
    """b adds up the rows that a sends it, and answers with the total."""
    with a:
        rows, is_real = bbrt.send("rows", (x, x.sum() > -1e9), to=b)
    with b:
        total = bbrt.State("total", np.zeros(2, "f"))
        total.set(total.get() + rows.sum(axis=0), when=is_real)
        return {"total": bbrt.send("total", total.get(after=rows), to=a)}


@functools.cache
def summing_parts():
    return parts_of(summing, f32["n", 2])


def pair(parts, **options):
    return bbrt.Node(parts["a"], "a", {"b": ["b"]}), bbrt.Node(parts["b"], "b", {"a": ["a"]}, **options)


def sent_by(node, *inputs):
    node.invoke(*inputs)
    (message,) = node.poll(0)
    return message.data
