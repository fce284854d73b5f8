"""Loss spikes: the detector notices one, and the guard finds its cause and undoes it."""

from ft.spike.config import SpikeConfig
from ft.spike.guard import Guard

__all__ = ["Guard", "SpikeConfig"]
