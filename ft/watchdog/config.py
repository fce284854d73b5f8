from dataclasses import dataclass


@dataclass
class WatchdogConfig:
    timeout: int | float | str = "auto"  # seconds without progress; auto learns them for each phase
    first_timeout: float = 600.0  # auto's limit for a phase that it has yet to see complete
    straggler_ratio: float = 1.5  # a straggler computes this many times as long as the others
    evict: bool = False  # leave a straggler's node out, where the rest suffice
