"""What the tests of real launchers on several nodes share."""

from support import ENDLESS, field

# Evaluation changes no bit, and slows the run down. So the run makes few steps, and the undisturbed
# run that it is compared with is short.
RUNNING = [*ENDLESS, "eval.every=1", "eval.sequences=100", "checkpoint.every=0"]


def training_on(job, names):
    """Wait for a group of just these nodes that has a snapshot of its own."""

    def is_training():
        starts = job.events("start")
        if not starts:
            return False
        start = starts[-1]
        has_these_nodes = sorted(worker["node"] for worker in start["workers"]) == sorted(names)
        tier = "peer" if len(names) > 1 else "memory"
        return has_these_nodes and job.events(
            "checkpoint", generation=start["generation"], tier=tier
        )

    job.wait_until(is_training, f"a group of {names}")


def stop(*jobs):
    for job in jobs:
        job.process.terminate()
    for job in jobs:
        assert job.wait() == 75, job.output()
        assert "Traceback" not in job.output()


def causes(run):
    return field(run, "failure", "cause")
