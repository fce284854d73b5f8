"""The launchers' protocol, simulated. Each launcher asserts that a round has one group and plan."""

import random

import pytest
from simulation import Job

from ft.launcher.cluster.pings import Answer
from ft.launcher.cluster.protocol import MOST_TAKEOVERS

SIZES = [2, 2, 3, 3, 4, 5, 6, 8]


def running_job(count, nnodes, **options):
    job = Job(nnodes, **options)
    job.start(count)
    assert job.settles_on(min(count, job.config.node_range()[1]))
    return job


def random_job(seed, count=None):
    rng = random.Random(seed)
    count = count or rng.choice(SIZES)
    most = rng.randint(max(2, count - 2), count)
    return running_job(count, f"{rng.randint(1, most)}:{most}", seed=seed, in_folder=seed % 2 == 0)


def hurt(job):
    """One random fault. Returns the launchers that it hits."""
    rng = job.rng
    victim = rng.choice(job.alive() or job.start())
    match rng.choice(["rank", "die", "die later", "freeze", "freeze later", "split", "leave"]):
        case "rank":
            victim.rank_failed = True
        case "die":
            victim.state = "dead"
        case "die later":
            victim.die_in(rng.randint(1, 30))
        case "freeze":
            victim.frozen_until = job.now + rng.uniform(1, 20)
        case "freeze later":
            victim.freeze_in(rng.randint(1, 30), rng.uniform(0.5, 15))
        case "split" if len(members := job.training()) > 2:
            minority = rng.sample(members, rng.randint(1, (len(members) - 1) // 2))
            for launcher in minority:
                launcher.side = 1
            return minority
        case "leave":
            victim.leaving = True
    return [victim]


def heal(job):
    """End all faults, and start launchers as a scheduler would, until the job could be full."""
    job.store_is_down = False
    for launcher in job.alive():
        launcher.side = 0
        launcher.at_store_call.clear()
    job.run(25, lambda: all(each.is_running() and not each.leaving for each in job.alive()))
    job.start(max(job.config.node_range()[1] - len(job.alive()), 0))


def assert_recovers(job):
    least, most = job.config.node_range()

    def has_every_fit_node():
        if len(job.alive()) < most:  # a stop with too few nodes has ended the job
            heal(job)
        fit = [each for each in job.alive() if not each.protocol.failures.is_unfit()]
        return len(job.training()) >= max(least, min(most, len(fit)))

    assert job.run(120, has_every_fit_node), [(each.me.id, each.state) for each in job.alive()]


@pytest.mark.parametrize("seed", range(150))
def test_after_any_overlapping_faults_a_full_group_forms(seed):
    job = random_job(seed)
    for _ in range(8):
        hurt(job)
        job.start(job.rng.random() < 0.3)
        job.store_is_down = job.rng.random() < 0.1
        job.run(job.rng.expovariate(1 / 3))
    heal(job)
    assert_recovers(job)


@pytest.mark.parametrize(("seed", "count"), [*((n, None) for n in range(60)), (0, 64), (1, 33)])
def test_no_sound_node_is_blamed(seed, count):
    job = random_job(seed, count)
    victims = set()
    for _ in range(3):
        victims |= {launcher.me.id for launcher in hurt(job)}
        job.run(15)
        heal(job)
        assert_recovers(job)
    assert job.blamed() <= victims


@pytest.mark.parametrize("calls", range(1, 40))
def test_the_first_node_may_die_at_any_point_of_a_restart(calls):
    job = running_job(3, "2:3")
    first, second, _ = job.training()
    second.rank_failed = True
    job.run(5, lambda: first.state != "training")
    first.die_in(calls)
    assert job.run(60, lambda: first.state == "dead")
    assert job.settles_on(2)


def test_the_loss_of_the_first_nodes_delays_no_plan():
    job = running_job(12, "2:12")
    for launcher in job.training()[:5]:
        launcher.state = "dead"
    job.run(20, lambda: any(launcher.state == "agreeing" for launcher in job.alive()))
    assert job.run(2, lambda: bool(job.plans))
    assert job.settles_on(7)


@pytest.mark.parametrize(("seconds", "is_lost"), [(20, False), (70, True)])
def test_a_member_that_answers_gets_a_minute_for_its_report(seconds, is_lost):
    job = running_job(2, "1:2")
    fast, slow = job.training()
    fast.rank_failed, slow.report_takes_s = True, seconds
    assert job.run(70, lambda: bool(job.plans))
    assert (slow.me.id in job.blamed()) == is_lost


def test_a_majority_waits_for_a_promised_report_although_a_ping_was_missed():
    job = running_job(3, "2:3")
    *others, busy = job.training()
    busy.report_takes_s = 3
    for launcher in others:
        launcher.report_takes_s = 1
        launcher.probe_all = lambda nodes: {
            node.id: Answer.NONE if node == busy.me else Answer.FULL for node in nodes
        }
    others[0].rank_failed = True
    assert job.run(5, lambda: bool(job.plans))
    assert busy.state != "reporting"


def test_a_node_that_leaves_while_it_waits_is_not_counted():
    job = Job("2")
    (early,) = job.start()
    job.run(1)
    early.leaving = True
    job.run(1)
    later = job.start(2)
    assert job.settles_on(2, seconds=2)
    assert job.groups == {0: [launcher.me for launcher in later]}


def test_a_new_node_reads_only_the_last_rounds_and_is_not_charged_for_them():
    job = Job("1:2")
    takeover = {"events": [{"event": "failure", "raised": "Superseded"}]}
    job.values = {f"{number}/plan": takeover for number in range(1000)} | {"heartbeat": [995, ""]}
    (new,) = job.start()
    assert job.settles_on(1)
    assert list(job.groups) == [1000]
    assert new.store_calls < 200
    assert new.protocol._takeovers.left() == MOST_TAKEOVERS


def test_a_spare_takes_over_when_every_member_is_gone():
    job = running_job(3, "1:2")
    members = job.training()
    job.run(10)
    for member in members:
        member.state = "dead"
    assert job.settles_on(1)
    lost = [row["node"] for row in job.events if row["event"] == "failure"]
    assert lost == [member.me.name for member in members]


def test_a_spare_starts_no_second_group_when_the_store_is_emptied():
    job = running_job(3, "1:2")
    members = job.training()
    for _ in range(2):
        job.values.clear()
        job.run(30)
        assert job.training() == members
        assert "0/waiting-0" in job.values
    assert list(job.groups) == [0]


def test_a_node_that_waits_for_more_saves_before_it_leaves():
    job = running_job(2, "2")
    last, lost = job.training()
    lost.state = "dead"
    job.run(20)
    last.leaving = True
    assert job.run(10, lambda: last.state == "training")
    assert (last.protocol.members, last.protocol.save_only) == ([last.me], True)


def test_quiet_launchers_seldom_use_a_folder_and_still_hear_news_at_once():
    job = running_job(2, "2:3")
    job.run(20)
    before = sum(launcher.store_calls for launcher in job.alive())
    job.run(100)
    assert sum(launcher.store_calls for launcher in job.alive()) - before < 2 * 100 * 2
    job.start()
    assert job.settles_on(3, seconds=4)
