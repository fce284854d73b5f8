from dataclasses import dataclass


@dataclass
class CheckpointConfig:
    every: int | str = "auto"  # steps between saves to storage; 0 saves only the last step
    memory_every: int | str = "auto"  # steps between snapshots in RAM; 0 turns them off
    mtbf: float = 10800.0  # seconds between failures: what `auto` assumes until it has seen some
    dir: str | None = None  # a folder or an s3:// URL; by default, `checkpoints` in run.dir
    memory_dir: str = "/dev/shm"  # this node's RAM
    keep: int = 3
    milestone_every: int = 0  # steps between checkpoints that are kept for good
    rewind: int = 0  # also keep one that is at least this many steps old
    blocking: bool = False  # wait for every save to complete
    start_over: bool = False  # from step 0, if there were checkpoints and none is usable
