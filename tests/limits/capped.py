"""Run by a test in a process of its own: hostile input, with little memory and processor time.

Prints each case's refusal as JSON. Going over either cap ends the process instead.
"""

import bz2
import json
import lzma
import resource
import zlib

import psutil
from kombu import Connection

from celery_sagas import InvalidArgument
from celery_sagas.api import codec
from celery_sagas.broker import compression, envelope, requests
from tests.limits.app import Data, nested

MIB = 1024 * 1024
SPARE_MEMORY, SPARE_SECONDS = 256 * MIB, 15
GOOD = {"version": 1, "id": "a", "type": "Data", "body": {}}


def zlib_bomb():
    """A gigabyte of zeros, made by repeating one flushed block."""
    packer = zlib.compressobj()
    first, block = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + block * 1023


def receive(body, method):
    channel = Connection("memory://").channel()
    compression.limit_channel(channel, MIB)
    frame = {"body": body, "headers": {"compression": method}, "properties": {"delivery_tag": 1}}
    raise channel.Message(frame, channel=channel).errors[0][1]


def cases():
    gzip, bzip2 = zlib_bomb(), bz2.compress(bytes(20 * MIB))
    xz = lzma.compress(bytes(20 * MIB), preset=0)
    many = {str(number): number for number in range(200_000)}
    wrong_items = b'{"numbers":[' + b"[]," * 340_000 + b"[]]}"
    return {
        "gzip bomb": lambda: receive(gzip, "application/x-gzip"),
        "bzip2 bomb": lambda: receive(bzip2, "application/x-bz2"),
        "lzma bomb": lambda: receive(xz, "application/x-lzma"),
        "other compression": lambda: receive(gzip, "application/x-other"),
        "large message": lambda: codec.capture(Data(anything="x" * 30 * MIB), MIB),
        "deep message": lambda: codec.capture(Data(anything=nested(5000)), MIB),
        "deep body": lambda: codec.load(Data, b'{"anything":' + b"[" * MIB),
        "deep body after a surrogate": lambda: codec.load(Data, b'["\\ud800",' + b"[" * MIB),
        "long number": lambda: codec.load(Data, b'{"numbers":[' + b"9" * MIB + b"]}"),
        "many wrong items": lambda: codec.load(Data, wrong_items),
        "large envelope": lambda: envelope.unwrap(GOOD | {"body": "x" * 30 * MIB}, MIB),
        "envelope with many headers": lambda: envelope.unwrap(GOOD | {"headers": many}, MIB),
        "envelope with a long id": lambda: envelope.unwrap(GOOD | {"id": "\0" * 30 * MIB}, MIB),
        "request with many headers": lambda: requests.parse_request(many, b"", None, MIB),
        "large request": lambda: requests.parse_request({}, bytes(30 * MIB), None, MIB),
    }


def main():
    hostile, refusals, process = cases(), {}, psutil.Process()
    memory = process.memory_info().vms + SPARE_MEMORY
    seconds = int(sum(process.cpu_times()[:2])) + SPARE_SECONDS
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    for name, attempt in hostile.items():
        try:
            attempt()
        except InvalidArgument as error:
            refusals[name] = str(error)
    print(json.dumps(refusals))


if __name__ == "__main__":
    main()
