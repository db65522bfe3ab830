"""A pytest plugin that gives the ordinary tests another build of the CPU kernel."""

import ctypes
import shlex
import struct
import subprocess

import numpy as np
import pytest

import tadema_kernels as tk

# Places among the 64-bit words of a Row (csrc/row.h) and of a Job (csrc/step.h).
LENGTH, KIND, GROUP, SLOT, PARAM, GRAD, STATES, SHADOWS = 2, 4, 6, 7, 8, 9, 10, 13
GROUPS, COUNTS, GRAD_SCALE, FOUND_INF, DECAY, DEVICE_STEP = 1, 2, 3, 5, 9, 11
ITEM_BYTES, STATE_BYTES, SCALAR_BYTES = (8, 4, 2, 2, 1), (8, 4, 2, 4, 1), (8, 4, 8, 4)
SETTINGS_BYTES = 64


def pointers(rows, job, shadows):
    """The array, the index and the size in bytes of each address that a launch may use."""
    for row in rows:
        shadow, param = divmod(int(row[KIND]), len(ITEM_BYTES))
        items = 2 * [ITEM_BYTES[param]] + 3 * [STATE_BYTES[param]] + shadows * [ITEM_BYTES[shadow]]
        yield from ((row, at, row[LENGTH] * item) for at, item in enumerate(items, PARAM))
    yield job, GROUPS, (rows[:, GROUP].max() + 1) * SETTINGS_BYTES
    yield job, COUNTS, (rows[:, SLOT].max() + 1) * 4
    for at, count in ((GRAD_SCALE, 1), (FOUND_INF, 1), (DECAY, shadows), (DEVICE_STEP, 1)):
        yield job, at, count * SCALAR_BYTES[job[at + 1]]


class KernelProcess:
    """Runs kernel_process.cpp."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        (self.base,) = struct.unpack("=q", self.receive(8))
        self.launches = 0

    def receive(self, size):
        data = self.process.stdout.read(size)
        assert len(data) == size, f"the kernel's process ended with {self.process.wait()}"
        return data

    def run(self, words, count, shadows, traffic, packed, threads, isa):
        """As `_native.run`. Each array keeps its offset from a 64-byte boundary."""
        rows = np.frombuffer(words, np.int64).reshape(count, SHADOWS + shadows).copy()
        job, memory, copies = np.frombuffer(packed, np.int64).copy(), bytearray(), {}

        def append(data, address=0):
            memory.extend(bytes((address - len(memory)) % 64) + data)
            return len(memory) - len(data)

        for array, at, size in pointers(rows, job, shadows):
            if array[at]:
                region = int(array[at]), int(size)
                if region not in copies:
                    copies[region] = append(ctypes.string_at(*region), region[0])
                array[at] = self.base + copies[region]
        table = append(rows.tobytes()), count, shadows, traffic
        launch = *table, append(job.tobytes()), job.nbytes, threads, isa
        self.process.stdin.write(struct.pack("=9q", len(memory), *launch) + memory)
        self.process.stdin.flush()
        result = self.receive(len(memory))
        for (address, size), at in copies.items():
            ctypes.memmove(address, result[at : at + size], size)
        self.launches += 1


def pytest_addoption(parser):
    parser.addoption("--kernel-process", help="a command that starts kernel_process.cpp")
    parser.addoption("--extension-folder", help="where another _native.abi3.so is")


def pytest_configure(config):
    if folder := config.getoption("--extension-folder"):
        tk.__path__.insert(0, folder)


@pytest.fixture(scope="session", autouse=True)
def other_build(pytestconfig):
    from tadema_kernels import _native

    if folder := pytestconfig.getoption("--extension-folder"):
        assert _native.__file__.startswith(folder)
        assert _native.THREADED
        yield
        return
    kernel = KernelProcess(shlex.split(pytestconfig.getoption("--kernel-process")))
    _native.run = kernel.run
    yield
    kernel.process.stdin.close()
    assert kernel.process.wait() == 0
    assert kernel.launches > 1000
