"""`ft.pulse.tick()`: tells the watchdog that long work of your own has made progress."""

from ft.watchdog.heartbeat import tick

__all__ = ["tick"]
