"""The update functions in plain PyTorch: the same meaning and the same bits, with no kernel."""

from typing import Any

import tadema_kernels


def ema_update_(*args: Any, **options: Any) -> None:
    """`tadema_kernels.ema_update_` with `backend="reference"`."""
    tadema_kernels.ema_update_(*args, **{"backend": "reference", **options})


def tadema_update_(*args: Any, **options: Any) -> None:
    """`tadema_kernels.tadema_update_` with `backend="reference"`."""
    tadema_kernels.tadema_update_(*args, **{"backend": "reference", **options})
