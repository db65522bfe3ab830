"""Faults of addressing that would otherwise show only on a GPU, or in gigabytes of tensors."""

import struct

import pytest
import torch
from support import FLOATS, assert_same

from tadema_kernels import Rate, Step, Stepped, Table, rules

BLOCK = 4096  # kBlockElements


def test_elements_past_2_to_the_32(kernel, tmp_path):
    skipped, rest = 2**32, 2 * BLOCK + 3
    if kernel.device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 17 << 30:
            pytest.skip("needs 17 GB of GPU memory")

    def untouched(name):
        if kernel.device == "cuda":
            return torch.empty(skipped + rest, dtype=torch.bfloat16, device="cuda")
        path = tmp_path / name  # a sparse file
        tensor = torch.from_file(str(path), True, skipped + rest, dtype=torch.bfloat16)
        path.unlink()
        return tensor

    shadow, param = untouched("shadow"), untouched("param")
    shadow[:rest] = shadow[skipped:] = 0
    param[:rest], param[skipped:] = 2, 1
    (whole,) = Table([(shadow,)], (param,), backend=kernel.backend).launchers
    # With the row's first block and byte moved below 0, a launch begins at element `skipped`.
    rows = whole.rows
    blocks, traffic = skipped // BLOCK, rows.traffic // len(shadow) * skipped
    words = struct.pack("=qq", -blocks, -traffic) + rows.words[16:]
    end = rows._replace(words=words, blocks=rows.blocks - blocks, traffic=rows.traffic - traffic)
    type(whole)(whole.module, end)(Rate((0.25,)), None, False)
    assert_same(shadow[skipped:], kernel.full(rest, 0.25, torch.bfloat16))
    assert not shadow[:rest].any()


@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_triton_is_promised_only_true_alignments(kernel, monkeypatch):
    """The interpreter ignores `tl.multiple_of`. On a GPU a false one is a misaligned access."""
    if not kernel.interpreted:
        pytest.skip("the GPU checks this itself")
    from tadema_kernels.backends.triton.element import pointer

    promises = []

    def checked_pointer(address, dtype, aligned):
        if aligned:
            promises.append(bool(address % 16 == 0))
        return pointer(address, dtype, aligned)

    monkeypatch.setattr("tadema_kernels.backends.triton.kernel.pointer", checked_pointer)
    for dtype in FLOATS[1:3]:
        offset = 8 // dtype.itemsize  # half an access
        for odd in range(4):  # the one array that starts off the boundary
            shadow, param, grad, state = (
                kernel.full(BLOCK + offset, 1, dtype)[offset * (i == odd) :][:BLOCK]
                for i in range(4)
            )
            stepped = Stepped({0: [state]}, {0: bytes(16)}, [0], ((grad,),))
            step = Step(
                rules.sgd, [0.5, 0, False, False, 0.5, 0, False, 0], None, None, torch.ones(1)
            )
            table = Table([(shadow,)], (param,), backend="triton", stepped=stepped)
            table.launch(Rate((0.25,)), stepped.grads, step)
    assert set(promises) == {True}
