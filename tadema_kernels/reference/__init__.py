"""The update functions in plain PyTorch: the same meaning and the same bits, with no kernel."""

from collections.abc import Iterable

from torch import Tensor

import tadema_kernels

__all__ = ["ema_update_", "tadema_update_"]


def ema_update_(
    shadows: Iterable[Tensor],
    params: Iterable[Tensor],
    decay: float | Tensor,
    *,
    seed: int | None = None,
    backend: str | None = "reference",
) -> None:
    """`tadema_kernels.ema_update_` with `backend="reference"`."""
    tadema_kernels.ema_update_(shadows, params, decay, seed=seed, backend=backend)


def tadema_update_(
    shadows: Iterable[Tensor],
    params: Iterable[Tensor],
    step: int | Tensor,
    *,
    decay: float = 0.999,
    tau: float = 100,
    warmup: float = 9,
    seed: int | None = None,
    backend: str | None = "reference",
) -> None:
    """`tadema_kernels.tadema_update_` with `backend="reference"`."""
    tadema_kernels.tadema_update_(
        shadows, params, step, decay=decay, tau=tau, warmup=warmup, seed=seed, backend=backend
    )
