"""How a table's tiles, of 4,096 elements each, are shared out among a GPU's blocks."""

# A block searches the table and works out its constants once, so it should take several tiles.
# `make gpu-sweep` measures the best number. The CUDA kernel takes up to 16.
MAX_TILES = 8
# But a job of fewer blocks than this, about five waves of an H100, ends with much of the card idle.
MIN_BLOCKS = 3072


def tiles_per_block(tiles: int) -> int:
    return min(tiles // MIN_BLOCKS, MAX_TILES) or 1
