"""How often to save."""

import math


def best_interval(cost_s: float, mtbf_s: float) -> float:
    """Young's interval: the seconds between saves at which saving and repeating cost the least."""
    return math.sqrt(2 * cost_s * mtbf_s)
