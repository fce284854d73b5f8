"""ftgpt with its stack off, as a worker for torchrun. It takes train.py's overrides.

It has the same sharding, data and optimizer, but no `ft.Session`: no snapshots, watchdog, spike
detector, votes or console. It logs only what it is timed by.
"""

import itertools
import sys

import torch

import data
import ft
import gpt
from configs import Config
from ft.parallel import device, sharding
from ft.parallel.grad_norm import grad_norm, gradients_of
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ftgpt import command_line


def build_model(cfg: Config, vocab_size: int, group: Group) -> gpt.Model:
    with torch.device("meta"):
        model = cfg.model.build(vocab_size)
    if cfg.parallel.fuses_loss(group.device):
        model.fuse_loss(device.compile_repeatably)
    sharding.shard(model, model.blocks(), cfg.parallel, group)
    sharding.initialise(
        [*model.named_parameters(), *model.named_buffers()], model.init_tensor, cfg.seed
    )
    return model


def train(cfg: Config) -> int:
    group = Group.join(cfg.train.device, transport=cfg.parallel.transport)
    run = ft.RunDir(cfg.run.dir)
    torch.set_num_threads(cfg.train.threads)
    corpus = data.prepare(cfg.data)
    stream = data.Stream(corpus, cfg.data, cfg.model.block_size, cfg.seed)
    model = build_model(cfg, corpus.vocab_size, group)
    gradients = Gradients(model, cfg.parallel, group, warn=print)
    optimizer = ft.Optimizer(model, cfg.optim, model.blocks())

    size = cfg.train.micro_batch
    for step in itertools.count(1):
        for number in gradients.micro_batches(cfg.train.global_batch // size):
            batch = stream.batch(stream.position + number * size, size)
            inputs, targets = (device.to_device(tokens, group.device) for tokens in batch)
            gradients.add(model(inputs, targets))
        lr = ft.learning_rate(cfg.optim, step, cfg.train.steps)
        optimizer.step(lr, grad_norm(gradients_of(model.parameters()), group))
        stream.position += cfg.train.global_batch
        if group.rank == 0:
            run.log_metrics(step=step, tokens=stream.position * cfg.model.block_size)
    return 0


if __name__ == "__main__":
    sys.exit(command_line.run(lambda request: train(request.config)))
