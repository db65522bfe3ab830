"""Fused moving-average updates on lists of tensors.

`__all__` is the public API. The other names here are all that the `tadema` package may import.
"""

import pkgutil

# Python started in a checkout imports this source folder, which holds no binaries after a plain
# `pip install .`. This lets it find the installed ones.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import reference
from .backends import choice as choice
from .backends import staging as staging
from .backends.choice import available_backends
from .backends.foreach import heal as heal
from .backends.foreach import not_finite as not_finite
from .checks import FLOATS as FLOATS
from .checks import check_capturable as check_capturable
from .checks import check_pair as check_pair
from .checks import check_shape as check_shape
from .checks import check_step as check_step
from .checks import check_tensor as check_tensor
from .checks import is_capturing as is_capturing
from .checks import is_strided as is_strided
from .dtensor import is_dtensor as is_dtensor
from .dtensor import local as local
from .dtensor import sharded_like as sharded_like
from .dtensor import sharding as sharding
from .dtensor import whole as whole
from .functional import ema_update_, tadema_update_
from .link import Guard as Guard
from .link import Link as Link
from .places import has_memory as has_memory
from .places import is_traced as is_traced
from .places import place as place
from .rate import COPY as COPY
from .rate import MAX_SHADOWS as MAX_SHADOWS
from .rate import Rate as Rate
from .rate import TanhSettings as TanhSettings
from .rate import scramble as scramble
from .reference import rules as rules
from .reference.update import pieces as pieces
from .scalars import Math as Math
from .scalars import Scalar as Scalar
from .scalars import checked_count as checked_count
from .scalars import checked_number as checked_number
from .scalars import math_for as math_for
from .step import Step as Step
from .step import upload as upload
from .table import Cell as Cell
from .table import Stepped as Stepped
from .table import Table as Table
from .table import tensors_in as tensors_in
from .tick import tick as tick

__all__ = ["available_backends", "ema_update_", "reference", "tadema_update_"]
