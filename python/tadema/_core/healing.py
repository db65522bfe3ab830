"""The foreach back end replaces a NaN in a shadow only some updates later. No read may see it."""

from contextlib import suppress

from tadema_kernels import heal, local, not_finite, tensors_in

from .average import Average


def heal_before_reading(average: Average, is_updating: bool = False) -> None:
    """Costs a pass over the shadows, once after each run of updates.

    Updates that are counted on a device leave nothing to heal.
    """
    clock = average.clock
    now = None if is_updating else (clock.count, clock.restarts)
    is_healed = now is not None and average.healed_at == now
    if not average.heals_late or is_healed or clock.on_device or average.source is None:
        return
    average.settle()
    if not_finite(list(map(local, average.shadows.values()))):
        with suppress(TypeError, ValueError):  # a broken model must not prevent a save
            pairs = average.follow(average.source.current())
            shadows, live = list(map(local, pairs.shadows)), tensors_in(pairs.cells)
            for i in not_finite(shadows):
                heal(shadows[i], local(live[i]))
    average.healed_at = now
