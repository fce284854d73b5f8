"""The checkpointer alone, on a state whose every value says which step it is from."""

import builtins
import contextlib
import dataclasses
import errno
import io
import itertools
import os
import random
import shutil
import threading
from pathlib import Path

import psutil
import pytest
import torch
from support import flip_bit, on_ranks, resume, saves
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import ft
from ft.checkpoint.format import shards
from ft.checkpoint.format.state import State
from ft.checkpoint.tiers import storage
from ft.checkpoint.tiers.peer import Peers
from ft.checkpoint.tiers.storage import Storage
from ft.parallel.device import Copier
from ft.parallel.sharding import rows_of

pytestmark = pytest.mark.job


class Stamped:
    """A state in which each value is the number of the last step, so mixed steps show."""

    def __init__(self, group, rows=5, width=3):
        self.local = torch.zeros(len(rows_of(rows, group.rank, group.size)), width)
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
        self.weight = DTensor.from_local(
            self.local, mesh, [Shard(0)], shape=(rows, width), stride=(width, 1)
        )
        self.counter = torch.tensor(0.0)
        self.step = 0

    def update(self, step):
        self.local.fill_(step)
        self.counter.fill_(step)
        self.step = step

    def steps(self):
        return {*self.local.unique().tolist(), self.counter.item(), self.step}

    def state_dict(self):
        return {"weight": self.weight, "counter": self.counter, "step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def make_step(group, state, checkpoints, step):
    state.counter += 0.5  # as a forward pass changes a buffer, while the copy is under way
    _, votes = group.exchange_rows(torch.zeros(1, 1), [0], 1, *checkpoints.fence(step))
    state.update(step)
    checkpoints.save(step, votes)


def stored_steps(folder):
    """Map each checkpoint's step to the set of steps that its contents are from."""
    found = {}
    store = Storage(str(folder / "checkpoints"))
    for manifest in (entry.manifest for entry in store.entries()):
        tensors = [
            t for f in manifest.files for t in shards.views(store.read(manifest.step, f)).values()
        ]
        values = {v for tensor in tensors for v in tensor.unique().tolist()}
        found[manifest.step] = values | {manifest.values["state.step"]}
    return found


def with_a_lagging_writer(group, folder):
    state = Stamped(group, 301, 1000)
    caught_up = threading.Event()
    config = ft.CheckpointConfig(every=1, memory_every=1, keep=100, memory_dir=str(folder / "ram"))
    _, checkpoints = resume(group, folder, config, {"state": state})
    write = Storage.write

    def lagging(*args):
        caught_up.wait()
        write(*args)

    if group.rank == 1:
        Storage.write = lagging
    for step in range(1, 101):
        make_step(group, state, checkpoints, step)
        if step == 50:
            caught_up.set()
    checkpoints.finish(100)


def test_a_slow_writer_is_skipped_with_an_event_and_never_mixes_two_steps(tmp_path):
    on_ranks(3, with_a_lagging_writer, tmp_path)
    run = ft.RunDir(tmp_path)
    stored = stored_steps(tmp_path)
    assert stored == {step: {step} for step in stored}
    assert {1, 100} <= stored.keys()
    skipped = {(row["step"], row["tier"]) for row in run.events("skip")}
    assert skipped >= {(step, "disk") for step in range(2, 51)}
    assert {step for step, _ in skipped} | stored.keys() == set(range(1, 101))
    assert set(saves(run, "memory")) == set(range(1, 101))


def with_a_lagging_copy(group, folder):
    state = Stamped(group)
    updated = threading.Event()
    copy = Copier.copy

    def lagging(*args):
        updated.wait(0.5)  # times out if the fence works, and returns at once if it does not
        copy(*args)

    Copier.copy = lagging
    config = ft.CheckpointConfig(every=10, memory_every=0)
    _, checkpoints = resume(group, folder, config, {"state": state})
    for step in 10, 11:
        make_step(group, state, checkpoints, step)
    updated.set()
    checkpoints.finish(11)


def test_the_update_waits_for_a_slow_copy(tmp_path):
    on_ranks(2, with_a_lagging_copy, tmp_path)
    assert stored_steps(tmp_path) == {10: {10}, 11: {11}}


def store_twice_and_finish(group, folder):
    state = Stamped(group)
    config = ft.CheckpointConfig(every=0, memory_every=1, memory_dir=str(folder / "ram"))
    _, checkpoints = resume(group, folder, config, {"state": state})
    for step in range(1, 5):
        make_step(group, state, checkpoints, step)
        if step in (2, 4):
            checkpoints.store(step)
            assert step in group.lead(lambda: list(stored_steps(folder)))
    checkpoints.finish(4)


def test_training_goes_on_after_store_and_finish_does_not_write_again(tmp_path):
    on_ranks(2, store_twice_and_finish, tmp_path)
    assert saves(ft.RunDir(tmp_path), "disk") == [2, 4]
    assert stored_steps(tmp_path) == {2: {2}, 4: {4}}


def refuse_other_placements(group):
    state = Stamped(group, rows=4, width=4)
    mesh = state.weight.device_mesh
    for placement in Shard(1), Replicate(), Partial():
        wrong = DTensor.from_local(torch.ones(4, 4), mesh, [placement])
        state.weight = wrong
        with pytest.raises(ft.InputError, match=r"cannot save state\.weight") as refusal:
            State({"state": state})
        assert repr(placement) in str(refusal.value)
        for advised in wrong.redistribute(placements=[Shard(0)]), wrong.full_tensor():
            state.weight = advised
            State({"state": state})


def test_a_dtensor_that_is_not_sharded_by_rows_is_refused_by_name():
    on_ranks(2, refuse_other_placements)


def refuse_an_uneven_split(group, folder):
    state = Stamped(group, rows=4, width=4)
    own_rows = torch.ones(1 + 2 * group.rank, 4)
    mesh = state.weight.device_mesh
    state.weight = DTensor.from_local(own_rows, mesh, [Shard(0)], shape=(4, 4), stride=(4, 1))
    with pytest.raises(ft.InputError, match=r"state\.weight: this rank holds . of its rows"):
        resume(group, folder, ft.CheckpointConfig(1, 0), {"state": state})


def test_rows_that_are_split_in_another_way_are_refused_by_name(tmp_path):
    on_ranks(2, refuse_an_uneven_split, tmp_path)


def with_a_lagging_peer(group, folder):
    group = dataclasses.replace(group, nodes=(0, 1))
    state = Stamped(group)
    caught_up = threading.Event()
    config = ft.CheckpointConfig(every=20, memory_every=1, memory_dir=f"{folder}/ram{group.rank}")
    _, checkpoints = resume(group, folder, config, {"state": state})
    make_step(group, state, checkpoints, 1)
    checkpoints._wait_for_saves()
    swap = Peers.swap
    Peers.swap = lambda *args: caught_up.wait() and swap(*args)
    for step in range(2, 21):
        make_step(group, state, checkpoints, step)
    caught_up.set()
    checkpoints.finish(20)


def test_a_slow_peer_holds_up_neither_memory_nor_storage(tmp_path):
    on_ranks(2, with_a_lagging_peer, tmp_path)
    skipped = [(row["step"], row["tier"]) for row in ft.RunDir(tmp_path).events("skip")]
    assert skipped == [(step, "peer") for step in range(3, 21)]


def lose_the_files_in_mid_run(group, folder):
    state = Stamped(group)
    _, checkpoints = resume(group, folder, config_for(folder), {"state": state})
    for step in range(1, 5):
        make_step(group, state, checkpoints, step)
        if step == 3:
            shutil.rmtree(folder / "ram")
    shutil.rmtree(folder / "checkpoints")
    return restored(group, folder)


def test_slots_that_are_deleted_under_a_live_run_are_made_again(tmp_path):
    assert on_ranks(1, lose_the_files_in_mid_run, tmp_path) == [4]


def two_hundred_saves(group, folder):
    group = dataclasses.replace(group, nodes=(0, 1))
    state = Stamped(group, 500, 1000)
    ram = folder / f"ram-{group.rank}"
    config = ft.CheckpointConfig(1, 1, keep=2, memory_dir=str(ram), blocking=True)
    _, checkpoints = resume(group, folder, config, {"state": state})
    process = psutil.Process()
    usage = []
    for step in range(1, 221):
        make_step(group, state, checkpoints, step)
        if step in (20, 220):
            files = [*ram.glob("*/*.safetensors"), *folder.glob("checkpoints/*/*.safetensors")]
            counts = [
                process.num_fds(),
                process.num_threads(),
                sum(f.stat().st_size for f in files),
            ]
            usage.append([process.memory_info().rss, *counts])
    checkpoints.finish(220)
    return usage


def test_memory_files_and_disk_stay_flat_over_200_saves(tmp_path):
    for (rss_before, *before), (rss_after, *after) in on_ranks(2, two_hundred_saves, tmp_path):
        assert after == before
        assert rss_after - rss_before < 4e6  # a leak of one shard in fifty would show
    for tier in "memory", "peer", "disk":
        assert saves(ft.RunDir(tmp_path), tier) == list(range(1, 221))


class Killed(BaseException):
    pass


CALLS = [
    "open",
    "fsync",
    "link",
    "replace",
    "unlink",
    "mkdir",
    "rmdir",
    "listdir",
    "posix_fallocate",
]


@contextlib.contextmanager
def watched_file_system(before):
    """Call `before(name, args)` ahead of each call, and in the middle of each write."""

    def watched(name, call):
        return lambda *args, **kwargs: before(name, args) or call(*args, **kwargs)

    def write_in_halves(path, content):
        content = content.encode() if isinstance(content, str) else content
        with path.open("wb", buffering=0) as file:
            file.write(content[: len(content) // 2])
            before("write", (path,))
            file.write(content[len(content) // 2 :])

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(io, "open"), (builtins, "open"), *((os, name) for name in CALLS)]:
            patch.setattr(module, name, watched(name, getattr(module, name)))
        patch.setattr(Path, "write_bytes", write_in_halves)
        patch.setattr(Path, "write_text", write_in_halves)
        yield


def config_for(folder, keep=1, memory_every=1):
    return ft.CheckpointConfig(
        1, memory_every, keep=keep, memory_dir=str(folder / "ram"), blocking=True
    )


def restored(group, folder, **settings):
    state = Stamped(group)
    found, _ = resume(group, folder, config_for(folder, **settings), {"state": state})
    assert state.steps() == {found.step}
    return found.step


def break_each_call(group, root, trouble):
    """Make step 4's save go wrong at its first call, then at its second, and so on."""
    storage.RETRY_AFTER_S = (0, 0)
    rng = random.Random(0)
    outcomes = []
    for fatal_call in itertools.count():
        folder = root / str(fatal_call)
        state = Stamped(group)
        calls = itertools.count()
        _, checkpoints = resume(group, folder, config_for(folder), {"state": state})
        steps_before = rng.randint(1, 3)  # the slot is new, or is being reused
        for step in range(4 - steps_before, 4):
            make_step(group, state, checkpoints, step)

        def before(name, args, calls=calls, fatal_call=fatal_call):
            number = next(calls)
            if number == fatal_call or (number > fatal_call and trouble != "passing"):
                # After a kill no clean-up runs, so every later call fails too.
                if trouble == "kill":
                    raise Killed
                raise OSError(rng.choice([errno.EIO, errno.ENOSPC]), "")

        with watched_file_system(before):
            with contextlib.suppress(Killed, OSError):
                make_step(group, state, checkpoints, 4)
            for tier in checkpoints._tiers:
                tier.thread.shutdown()
        if next(calls) <= fatal_call:
            return outcomes
        without_ram = root / f"{fatal_call}-rebooted"
        shutil.copytree(folder, without_ram)
        shutil.rmtree(without_ram / "ram")
        outcomes.append([restored(group, folder), restored(group, without_ram)])
    raise AssertionError


@pytest.mark.parametrize("trouble", ["kill", "lasting", "passing"])
def test_a_save_broken_at_any_file_system_call_leaves_a_whole_step(tmp_path, trouble):
    (outcomes,) = on_ranks(1, break_each_call, tmp_path, trouble)
    assert len(outcomes) > 30
    for tier in zip(*outcomes, strict=True):
        assert set(tier) == {3, 4}
    if trouble == "passing":  # retried, unless it hit the snapshot or the logs
        assert [disk for _, disk in outcomes].count(4) > len(outcomes) * 0.7


def record_syncs(group, folder):
    state = Stamped(group)
    calls = []
    _, checkpoints = resume(group, folder, config_for(folder, memory_every=0), {"state": state})

    def before(name, args):
        if name == "fsync":
            calls.append(["sync", Path(f"/proc/self/fd/{args[0]}").readlink().name.split(".")[:2]])
        elif name in ("link", "replace"):
            calls.append(["name", Path(args[1]).name])

    with watched_file_system(before):
        make_step(group, state, checkpoints, 1)
    return [f"{what} {name if what == 'name' else name[0] or name[1]}" for what, name in calls]


def test_files_and_folders_are_synced_before_the_manifest_has_its_name(tmp_path):
    (calls,) = on_ranks(1, record_syncs, tmp_path)
    shard = "rank-00000-gen-000001"
    folder = "sync step-00000001"
    expected = ["sync checkpoints", f"sync {shard}", f"name {shard}.safetensors", folder]
    expected += ["sync manifest", "name manifest.json", folder]
    remaining = iter(calls)
    assert all(call in remaining for call in expected), calls


def damage_each_file(group, root):
    """Save three steps in every tier of two nodes. Then damage each file in turn, and restore."""
    group = dataclasses.replace(group, nodes=(0, 1))

    def settings(folder):
        return dataclasses.replace(
            config_for(folder, keep=2), memory_dir=f"{folder}/ram{group.rank}"
        )

    state = Stamped(group)
    folder, whole = root / "run", root / "whole"
    _, checkpoints = resume(group, folder, settings(folder), {"state": state})
    for step in 1, 2, 3:
        make_step(group, state, checkpoints, step)
    checkpoints.abandon()
    group.lead(lambda: str(shutil.copytree(folder, whole)))
    rng = random.Random(0)
    outcomes = []
    damages = [
        Path.unlink,
        lambda file: os.truncate(file, rng.randrange(file.stat().st_size)),
        lambda file: flip_bit(file, rng.randrange(file.stat().st_size)),
    ]
    for lost in ["checkpoints"], ["checkpoints", "ram1"], ["ram0", "ram1"]:
        manifests = list(whole.glob("ram*/*/*.json"))  # other slots have not been used yet
        files = [*manifests, *(file.with_suffix(".safetensors") for file in manifests)]
        files += whole.glob("checkpoints/*/*")
        files = [f.relative_to(whole) for f in sorted(files) if not set(f.parts) & set(lost)]
        for file, damage in itertools.product(files, damages):
            group.gather(None)  # a barrier: rank 1 must have finished with the last damage
            if group.rank == 0:
                shutil.rmtree(folder)
                shutil.copytree(whole, folder, ignore=shutil.ignore_patterns(*lost))
                damage(folder / file)
            group.gather(None)  # a barrier: rank 1 must not look before the damage is done
            state = Stamped(group)
            found, checkpoints = resume(group, folder, settings(folder), {"state": state})
            checkpoints.abandon()  # its threads prepare slots in the folder
            assert state.steps() == {found.step}
            outcomes.append(["+".join(lost), found.step, found.source])
    return outcomes


def test_any_one_damaged_file_leaves_a_whole_step_that_all_ranks_agree_on(tmp_path):
    outcomes, others = on_ranks(2, damage_each_file, tmp_path)
    assert outcomes == others
    assert len(outcomes) == 3 * (20 + 10 + 6)
    assert set(map(tuple, outcomes)) == {
        ("checkpoints", 3, "memory"),
        ("checkpoints", 3, "peer"),
        ("checkpoints+ram1", 3, "peer"),
        ("checkpoints+ram1", 2, "peer"),
        ("ram0+ram1", 3, "disk"),
        ("ram0+ram1", 2, "disk"),
    }
