"""Choosing the decay after training: record a few averages, then synthesise any other."""

from .._core.profiles import profile
from .._extras import needs_extra

with needs_extra("posthoc"):
    from .recorder import Recorder
    from .sweeping import Sweep, Trial, sweep
    from .synthesis import Synthesis, synthesize

__all__ = ["Recorder", "Sweep", "Synthesis", "Trial", "profile", "sweep", "synthesize"]
