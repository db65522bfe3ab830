"""Tells whether other weights were put into a model between two of a trainer's runs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tadema_kernels import FLOATS, local

from ..ema import EMA

_SAMPLES = 64  # of each tensor; other weights differ nearly everywhere
Samples = dict[str, Tensor]


def _sample(tensors: Mapping[str, Tensor]) -> Samples:
    samples = {}
    for name, tensor in tensors.items():
        values = local(tensor)
        if type(values) in (Tensor, nn.Parameter) and values.dtype in FLOATS and not values.is_meta:
            stride = values.numel() // _SAMPLES | 1
            samples[name] = values.detach().flatten()[::stride].to("cpu", copy=True)
    return samples


def _same(old: Samples, new: Samples) -> bool:
    """A cast changes nothing here. A tensor of another size is for the EMA to deal with."""
    return all(
        any(
            torch.allclose(old[name].to(dtype).double(), now.double(), 0, 0, equal_nan=True)
            for dtype in FLOATS
        )
        for name, now in new.items()
        if name in old and old[name].shape == now.shape
    )


def _weights(ema: EMA) -> Samples:
    model, average = ema._model.current(), ema._average
    parameters = {n: model.tensor(i) for i, n in enumerate(model.names) if i not in model.buffers}
    if average.is_whole:
        return _sample({n: p for n, p in parameters.items() if n in average.shadows})
    return _sample({n: p for n, p in parameters.items() if p.requires_grad})


def _shadows(ema: EMA) -> Samples:
    ema._average.settle()
    return _sample(ema._average.shadows)


class Fingerprint:
    """Samples of the weights and of their average. Values show a write however it was made."""

    def __init__(self, ema: EMA) -> None:
        self._weights, self._shadows = _weights(ema), _shadows(ema)

    def was_replaced(self, ema: EMA) -> bool:
        """False also if the average was loaded along with the weights, or copied into them."""
        weights = _weights(ema)
        if _same(self._weights, weights):
            return False
        shadows = _shadows(ema)
        is_copy = ema._average.is_whole and _same(shadows, weights)
        return _same(self._shadows, shadows) and not is_copy
