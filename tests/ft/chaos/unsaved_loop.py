"""A loop with a bug: its learning rate decays in a variable that no checkpoint holds."""

import sys

import torch
from torch import nn

import ft


def train(session):
    model = nn.Linear(3, 5)
    session.shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    session.restore({"model": model, "optim": optimizer})

    lr = 0.1
    for step in session.steps(12):
        for _ in step.micro_batches(3):
            step.backward(model(torch.randn(4, 3)).square().mean())
        step.synchronize()
        if step.is_spike:
            return session.roll_back()
        lr *= 0.9
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        step.log()
        session.checkpoint()
        if step.stop_requested:
            return session.save_and_stop()
    return session.finish()


if __name__ == "__main__":
    # Without its checks, so that it is the trial that must find the bug.
    sys.exit(ft.run(train, sys.argv[1], device="cpu", audit=ft.AuditConfig(every=0)))
