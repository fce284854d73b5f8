from dataclasses import dataclass


@dataclass
class CheckpointConfig:
    every: int | str = "auto"  # steps; auto is Young's interval; 0 saves only the last step
    keep: int = 3
    dir: str | None = None  # by default, `checkpoints` in run.dir
    mtbf: float = 10800.0  # seconds between failures, for `auto`
