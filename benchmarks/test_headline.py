"""The figures that matter most on a GPU, each after a check of the result at the same size."""

import pytest
from headline import JOBS
from race import micros, race, yardstick


@pytest.mark.parametrize("name", JOBS)
def test_headline(benchmark, record, device, name):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    job = JOBS[name]()
    assert job.agrees_with_reference("cuda")
    assert job.agrees_with_reference("triton")
    copy, copied = yardstick(job.traffic, device)
    rivals = {"Triton": [job.call("triton")], job.rival_name: [job.rival()], "copy": [copy]}
    ours, times = race(benchmark, device, job.call("cuda"), rivals)
    copy_rate, times = copied / times.pop("copy"), {"CUDA": ours, **times}
    row = {"job": name, "parity": "ok"}
    for contender, seconds in times.items():
        row[f"{contender} µs"] = micros(seconds)
    for backend in ("CUDA", "Triton"):
        row[f"{backend} % of copy"] = round(100 * job.traffic / times[backend] / copy_rate, 1)
    record("Headline", {**row, "copy GB/s": round(copy_rate / 1e9)})
