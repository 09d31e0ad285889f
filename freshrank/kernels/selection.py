"""Finds where the best of many scores begin, so that only those need pass through a heap."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import routine

_REACH, _HALVINGS = 64.0, 16  # scores are log-odds, or the like


@routine
def floor_of_best(scores: Array, count: int) -> float:
    """A value that at least `count` of the float32 scores reach, and seldom many more; or -inf.

    It bisects, since counting takes vector instructions and no branch.
    """
    floor, low, high = -np.inf, -_REACH, _REACH
    for _ in range(_HALVINGS if len(scores) > 2 * count else 0):
        middle, reaching = np.float32((low + high) / 2), 0
        for i in range(len(scores)):
            reaching += scores[i] >= middle
        if reaching < count:
            high = float(middle)
        else:
            floor = low = float(middle)
            if reaching <= count + count // 8:
                break
    return floor
