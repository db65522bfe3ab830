"""What the tests of both callbacks' logs share."""

import numpy as np
from support import to_numpy


def oracle_distance(ema, model):
    live = {name: to_numpy(tensor) for name, tensor in model.named_parameters()}
    gaps = [values - to_numpy(ema.shadows[name]) for name, values in live.items()]
    gap, size = (sum(np.square(part).sum() for part in parts) for parts in (gaps, live.values()))
    return np.sqrt(gap / size)


def count_calls(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda self: calls.append(self) or method(self))
    return calls
