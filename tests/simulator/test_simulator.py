"""The simulator's own tests, on kernels of their own. They follow SIM_MODE and SIM_DEVICES."""

import ctypes
import os
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import pytest
import torch

simgpu = pytest.importorskip("simgpu", reason="runs only on the simulator")
pytestmark = pytest.mark.gpu

CUDA = ctypes.CDLL("libcuda.so.1")
CUDA.cudaGetErrorString.restype = c_char_p
LAZY = os.environ.get("SIM_MODE", "lazy") == "lazy"
KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry test(.param .u64 pointer) .maxntid 64, 1, 1 {
  .reg .pred %p;
  .reg .b16 %h;
  .reg .b32 %r<3>;
  .reg .b64 %at, %offset;
  .shared .align 4 .b8 common[256];
  ld.param.u64 %at, [pointer];
  mov.u32 %r0, %tid.x;
  mul.wide.u32 %offset, %r0, 4;
  add.u64 %at, %at, %offset;
  ld.global.u32 %r1, [%at];
  BODY
  st.global.u32 [%at], %r1;
  ret;
}
"""
INCREMENT = "add.u32 %r1, %r1, 1;"


def call(name, *arguments):
    if error := getattr(CUDA, name)(*arguments):
        CUDA.cudaGetLastError()  # or torch would report it again
        raise RuntimeError(CUDA.cudaGetErrorString(error).decode())


def launch(body, address, threads=1, stream=None):
    """Each thread loads its word into %r1, runs `body`, and stores %r1 again."""
    module, function = c_void_p(), c_void_p()
    call("cuModuleLoadData", byref(module), KERNEL.replace("BODY", body).encode())
    call("cuModuleGetFunction", byref(function), module, b"test")
    stream = c_void_p((stream or torch.cuda.current_stream()).cuda_stream)
    arguments = byref(ctypes.pointer(c_uint64(address)))
    call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, None)


def words(*values, device="cuda"):
    return torch.tensor(values, dtype=torch.uint32, device=device)


def pinned_zero():
    """The host can watch this without waiting for the device."""
    return torch.zeros(1, dtype=torch.int32).pin_memory()


def assert_faults(message):
    with pytest.raises(RuntimeError, match=message):
        call("cudaDeviceSynchronize")


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        (INCREMENT, 2**32 - 1, 0),
        ("shr.s32 %r1, %r1, 40;", 2**31, 2**32 - 1),
        ("mul.hi.s32 %r1, %r1, -2;", 2**30, 2**32 - 1),
        ("bfe.s32 %r1, %r1, 4, 4;", 0x90, 2**32 - 7),
        ("prmt.b32 %r1, %r1, 0, 0x4801;", 0x1280, 0x00FF8012),
        ("add.rn.f32 %r1, %r1, 0f33800000;", 0x3F800000, 0x3F800000),  # 1 + half an ulp
        ("add.rp.f32 %r1, %r1, 0f33800000;", 0x3F800000, 0x3F800001),
        ("add.f32 %r1, %r1, %r1;", 1, 2),
        ("add.ftz.f32 %r1, %r1, %r1;", 1, 0),
        ("cvt.rn.bf16.f32 %h, %r1; cvt.u32.u16 %r1, %h;", 0x3F818000, 0x3F82),  # a tie
        ("cvt.rzi.s32.f32 %r1, %r1;", 0x7F800000, 2**31 - 1),
        ("setp.ltu.f32 %p, %r1, %r1; selp.u32 %r1, 7, 8, %p;", 0x7FC00000, 7),
    ],
)
def test_an_instruction(body, given, expected):
    values = words(given)
    launch(body, values.data_ptr())
    assert values.tolist() == [expected]


THROUGH_SHARED = """
  shl.b32 %r0, %r0, 2; st.shared.u32 [%r0], %r1; BARRIER;
  xor.b32 %r0, %r0, 4; ld.shared.u32 %r1, [%r0];
"""


@pytest.mark.parametrize(
    "body",
    [
        "shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;",
        THROUGH_SHARED.replace("BARRIER", "bar.sync 0"),
        THROUGH_SHARED.replace("BARRIER", "bar.warp.sync -1"),
    ],
    ids=["shuffle", "block barrier", "warp barrier"],
)
def test_neighbours_swap_their_words(body):
    values = words(*range(64))
    launch(body, values.data_ptr(), 64)
    assert values.tolist() == [i ^ 1 for i in range(64)]


def test_an_access_past_an_allocation_or_after_its_free_is_a_fault():
    memory = c_void_p()
    call("cudaMalloc", byref(memory), c_size_t(16))
    launch(INCREMENT, memory.value, threads=4)
    call("cudaDeviceSynchronize")
    launch(INCREMENT, memory.value, threads=5)
    assert_faults("illegal memory access.*ld.global.u32.*thread 4")
    call("cudaFree", memory)
    launch(INCREMENT, memory.value)
    assert_faults("illegal memory access")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r1, [%at+2];", "misaligned address"),
        ("ld.global.v2.u32 {%r1, %r2}, [%at+4];", "misaligned address"),
        ("ld.shared.u32 %r1, [common+256];", "out of bounds"),
        ("brev.b32 %r1, %r1;", "not simulated: brev.b32"),
        ("add.sat.s32 %r1, %r1, 1;", "not simulated: add.sat.s32"),
        ("cvt.rz.f32.s32 %r1, %r1;", "not simulated: cvt.rz.f32.s32"),
        ("ld.acquire.gpu.u32 %r1, [%at];", "not simulated: ld.acquire.gpu.u32"),
        ("mov.u32 %r1, %clock;", "not simulated: mov.u32 of %clock"),
        ("bar.sync 1, 32;", "not simulated: bar.sync for part of a block"),
    ],
)
def test_a_bad_or_unknown_instruction_is_a_fault_by_name(body, message):
    values = words(0, 0, 0, 0)
    launch(body, values.data_ptr())
    assert_faults(message)


def test_a_block_outside_the_launch_bounds_is_refused():
    with pytest.raises(RuntimeError, match="launch bounds"):
        launch(INCREMENT, words(*range(65)).data_ptr(), 65)


@pytest.mark.parametrize(
    "name", ["cudaMallocManaged", "cuMemAlloc_v2", "cublasSgetrfBatched", "ncclSend"]
)
def test_an_unknown_call_fails_by_name_and_again_at_the_next_wait(name):
    with pytest.raises(RuntimeError, match=f"not simulated: {name}"):
        call(name)
    assert_faults(name)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_devices_memory_and_streams_are_refused():
    values = words(0, device="cuda:1")
    launch(INCREMENT, values.data_ptr())
    assert_faults("another device's memory")
    with pytest.raises(RuntimeError, match="another device's stream"):
        launch(INCREMENT, values.data_ptr(), stream=torch.cuda.Stream(1))


def test_work_runs_at_once_or_only_when_it_is_waited_for():
    early, late, side = pinned_zero(), pinned_zero(), torch.cuda.Stream()
    launch(INCREMENT, early.data_ptr())
    with torch.cuda.stream(side):
        launch(INCREMENT, late.data_ptr())
    assert early.item() == late.item() == (not LAZY)
    torch.cuda.current_stream().synchronize()
    assert (early.item(), late.item()) == (1, not LAZY)
    side.synchronize()
    assert late.item() == 1


@pytest.mark.parametrize("waits", [False, True])
def test_only_a_wait_orders_a_stream_after_a_sleeping_one(waits):
    value, side = pinned_zero(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)
        launch(INCREMENT, value.data_ptr())
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    launch("shl.b32 %r1, %r1, 1;", value.data_ptr())
    torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert value.item() == (2 if waits else 1)


def test_a_graph_runs_kernels_and_operators_only_when_it_is_replayed():
    values, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(INCREMENT, values.data_ptr())
        values *= 2
    assert values.item() == 0
    graph.replay()
    graph.replay()
    assert values.item() == 6


def allocate(stream):
    call("cudaMalloc", byref(c_void_p()), c_size_t(4))


def synchronize(stream):
    call("cudaStreamSynchronize", c_void_p(stream.cuda_stream))


def wait_for_uncaptured_work(stream):
    event = torch.cuda.default_stream().record_event()
    call("cudaStreamWaitEvent", c_void_p(stream.cuda_stream), c_void_p(event.cuda_event), 0)


@pytest.mark.parametrize("action", [allocate, synchronize, wait_for_uncaptured_work])
def test_a_call_that_a_capture_forbids_fails_and_spoils_it(action):
    stream = torch.cuda.Stream()
    call("cudaStreamBeginCapture", c_void_p(stream.cuda_stream), 0)
    with pytest.raises(RuntimeError, match=r"not permitted|uncaptured work"):
        action(stream)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        call("cudaStreamEndCapture", c_void_p(stream.cuda_stream), byref(c_void_p()))


def test_a_capture_must_join_the_streams_that_it_forks():
    values, origin, side = words(0), torch.cuda.Stream(), torch.cuda.Stream()
    call("cudaStreamBeginCapture", c_void_p(origin.cuda_stream), 0)
    side.wait_stream(origin)
    with torch.cuda.stream(side):
        launch(INCREMENT, values.data_ptr())
    with pytest.raises(RuntimeError, match="unjoined"):
        call("cudaStreamEndCapture", c_void_p(origin.cuda_stream), byref(c_void_p()))


def test_counts_are_of_the_calls_since_the_last():
    source = pinned_zero()
    simgpu.counts()
    values = source.to("cuda", non_blocking=True)
    launch(INCREMENT, values.data_ptr())
    assert values.add_(1).item() == 2
    counts = simgpu.counts()
    expected = {"launches": 2, "copy H2D": 1, "bytes H2D": 4, "copy D2H": 1, "cuLaunchKernel": 1}
    assert {name: counts[name] for name in expected} == expected
    assert simgpu.counts() == {}
