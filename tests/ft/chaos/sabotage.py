"""`train.py` with one deliberate bug. The environment variable SABOTAGE names its function.

Workers import the script that their launcher was started with, so they get the bug too.
"""

import os
import sys

import data
import ft
import train
from ft.parallel.gradients import Gradients
from ft.session import session, sharded_model, step


def optimizer_state():
    def forget(self, state):
        for moments in self.state_dict()["state"].values():
            for value in moments.values():
                value.zero_()

    ft.Optimizer.load_state_dict = forget


def data_position():
    data.Stream.load_state_dict = lambda self, state: None


def random_seeding():
    """Seed only once in each process, as most trainers do."""
    seed_all = session.seed_all

    def once(seed, *purpose):
        seed_all(seed)
        session.seed_all = step.seed_all = lambda *_: None

    session.seed_all = step.seed_all = once


def schedule_position():
    calls, learning_rate = iter(range(1, 10**9)), ft.learning_rate
    ft.learning_rate = lambda config, step, steps: learning_rate(config, next(calls), steps)


def ordered_reduction():
    native = ft.ParallelConfig(reduce="native")
    sharded_model.Gradients = lambda model, _, group, warn: Gradients(model, native, group, warn)


def moving_average():
    """Log a moving average of the loss, but do not save it. The weights stay correct."""
    log_metrics = ft.RunDir.log_metrics
    ema = 0.0

    def log_with_ema(self, **fields):
        nonlocal ema
        ema = 0.9 * ema + 0.1 * fields["loss"]
        log_metrics(self, **fields, ema=ema)

    ft.RunDir.log_metrics = log_with_ema


globals()[os.environ["SABOTAGE"]]()
if __name__ == "__main__":
    sys.exit(train.main())
