from dataclasses import dataclass, field


@dataclass
class SpikeConfig:
    enabled: bool = True
    rewind: int = 20  # steps before a spike that are undone, and whose batches are left out
    skip_ahead: int = 50  # steps after it whose batches are left out too
    max_attempts: int = 5  # to get past one place
    sigmas: float = 6.0  # an outlier is this many times the usual noise above the usual level,
    rise: float = 0.5  # and its loss is above it by this share (of the level, or of 1 if more)
    patience: int = 3  # outliers in a row that make a spike
    skip: list[list[int]] = field(default_factory=list)  # [start, end) of more positions to skip
