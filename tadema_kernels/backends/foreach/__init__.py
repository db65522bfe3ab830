"""The back end for wherever no kernel runs: torch's own operators, on whole lists of tensors."""

from .healing import heal as heal
from .healing import not_finite as not_finite
from .lists import Lists as Lists
