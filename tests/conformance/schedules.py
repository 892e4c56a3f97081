"""Where the engines change schedule, and the (rows, width) pairs that land on each side.

When a tuning number changes in src/, change it here too.
"""

from collections.abc import Callable
from dataclasses import dataclass

PACK_BYTES = 16

# The widest row of each GPU schedule, in packs. Wider rows than the last are streamed.
GPU_TEAM_PACKS = (1, 2, 4, 8, 16, 32, 64)
GPU_WARP_PACKS = (128,)
GPU_BLOCK_PACKS = (1024, 2048)
GPU_CLUSTER_PACKS = (4096, 32768, 65536)
GPU_ROW_PACKS = GPU_TEAM_PACKS + GPU_WARP_PACKS + GPU_BLOCK_PACKS + GPU_CLUSTER_PACKS
# More rows than the GPU has resident blocks, so that a block sums columns over several.
GPU_MANY_ROWS = 2053
# The side of a transposed tile and the elements of a block, in the map engine.
GPU_MAP_EDGES = (32, 64, 1024, 2048, 4096)

# Vectors of 4, 8 and 16 lanes, and loops unrolled over up to four of them.
CPU_VECTOR_EDGES = (4, 8, 16, 32, 64)
# The tiles that strided operands are staged in.
CPU_TILE_EDGES = (256, 1024, 4096)
# The columns that a sum adds up in float32, for 4, 8 and 16 lanes.
CPU_STRETCH_EDGES = (256, 512, 2048)
# The widest rows that run abreast, and whose exponentials are summed in one piece.
CPU_UNSEGMENTED = 8192
CPU_THREADING_ELEMENTS = 16384


@dataclass(frozen=True)
class Sizes:
    """Functions of (device, elements in a pack) that list (rows, width) pairs."""

    thresholds: Callable  # both sides of every threshold
    schedules: Callable  # one small case for each schedule


def pack_of(dtype):
    return PACK_BYTES // dtype.itemsize


def around(edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


def with_rows(widths):
    """An odd number of rows for each width: enough to fill more than a block with short rows, and few long ones."""
    return [(min(max(4096 // width, 3), 131) | 1, width) for width in widths]


def _cpu_thresholds(device, pack):
    threaded = CPU_THREADING_ELEMENTS
    return [
        *with_rows([1, 2, *around(CPU_VECTOR_EDGES), 100, *around(CPU_TILE_EDGES)]),
        *[(rows, 128) for rows in around([threaded // 128])],
        *[(1, width) for width in (*around([threaded]), 4 * threaded + 3)],
        *[(19, edge + step) for edge in (*CPU_STRETCH_EDGES, CPU_UNSEGMENTED) for step in (0, 1)],
        (2053, 19),
        (67, 1025),
    ]


def _cpu_schedules(device, pack):
    return [(9, 24), (5, 67), (3, CPU_TILE_EDGES[-1] + 5), (131, 264), (1, 3 * CPU_THREADING_ELEMENTS + 6)]


def _row_thresholds(device, pack):
    if device == "cpu":
        return _cpu_thresholds(device, pack)
    edges = [packs * pack for packs in GPU_ROW_PACKS]
    return [
        *with_rows([1, 2, *around(edges), *(edge + pack for edge in edges)]),
        *[(GPU_MANY_ROWS, width) for width in (3 * pack, 67, 33 * pack)],
        # The wider a row, the fewer of them are resident.
        (GPU_MANY_ROWS, (GPU_WARP_PACKS[-1] + 1) * pack),
        (GPU_MANY_ROWS // 4, (GPU_BLOCK_PACKS[0] + 1) * pack),
        (GPU_MANY_ROWS // 14, (GPU_BLOCK_PACKS[-1] + 1) * pack),
        *[(1, width) for width in (pack, 1025, 50257, edges[-1] + pack)],
        (67, 1025),
        (264, 520),
    ]


def _row_schedules(device, pack):
    if device == "cpu":
        return _cpu_schedules(device, pack)
    # Just past a threshold is the smallest case of the next schedule.
    limits = (GPU_TEAM_PACKS[1], GPU_TEAM_PACKS[-1], *GPU_WARP_PACKS, GPU_BLOCK_PACKS[0])
    return [
        *[(5, (packs + 1) * pack) for packs in limits],
        (2, (GPU_BLOCK_PACKS[-1] + 1) * pack),
        (1, (GPU_CLUSTER_PACKS[-1] + 1) * pack),
        (GPU_MANY_ROWS, 2 * pack),
        (72, 9 * pack),
    ]


def _map_thresholds(device, pack):
    if device == "cpu":
        return _cpu_thresholds(device, pack)
    return [
        *with_rows([1, 2, *around([pack, *GPU_MAP_EDGES])]),
        *[(side, side) for side in around(GPU_MAP_EDGES[:2])],
        (1, 1),
        (1, 65536 + pack),
        (GPU_MANY_ROWS, 3 * pack),
        (GPU_MANY_ROWS, 67),
        (264, 520),
    ]


def _map_schedules(device, pack):
    return _cpu_schedules(device, pack) if device == "cpu" else [(5, 67), (72, 136), (GPU_MANY_ROWS, 2 * pack)]


ROWS = Sizes(_row_thresholds, _row_schedules)
MAP = Sizes(_map_thresholds, _map_schedules)
