"""Moving averages of a PyTorch model's weights, updated in one fused launch."""

from . import migrations, optim, schedules
from ._disk.averaging import average_checkpoints
from .ema import EMA
from .group import EMAGroup

__all__ = ["EMA", "EMAGroup", "average_checkpoints", "migrations", "optim", "schedules"]
