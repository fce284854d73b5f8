"""The words in which the console reports each event."""

from ft.records.events import describe_incident, is_rehearsals_finding
from ft.records.jsonl import Row

_INTERVAL_RULES = {
    "young": "Young's interval for a cost of {cost_s:,.3f} s and an MTBF of {mtbf_s:,.0f} s",
    "daly": "Daly's interval for a cost of {cost_s:,.3f} s and an MTBF of {mtbf_s:,.0f} s",
    "flush": "no more often, because a save takes {flush_s:,.2f} s",
}
_WAITING = {
    "joining": "is joining",
    "spare": "waits as a spare",
    "unfit": "is left out while the rest suffice: it keeps failing, is slow, or may cause hangs",
    "cut off": "is left out until it can reach the others",
    "too few": "waits for more nodes, up to launch.timeout",
}
_OPERATOR_NAME_WIDTH = 60


def describe(row: Row) -> str | None:
    """The text for an event, or None if it is not shown."""
    match row["event"]:
        case "restore":
            return resumed(row)
        case "initialise" if "parameters" in row:
            return f"starting with {row['parameters']:,} parameters{_origin(row.get('init_from'))}"
        case "data":
            return _data(row)
        case "straggler":
            return (
                f"warning: rank {row['rank']} on {row['node']} is a straggler: "
                f"it computes {row['ratio']:.1f} times as long as the others"
            )
        case "spike":
            return f"spike at step {row['step']}: {row['reason']}. Running it again to see why"
        case "corruption" if "cause" in row:
            culprit = f". Rank {row['rank']} on {row['node']} is at fault" if "rank" in row else ""
            return (
                f"warning: silent corruption at step {row['step']}: {row['cause']}{culprit}. "
                "Going back to the last clean audit"
            )
        case "corruption" if is_rehearsals_finding(row):
            found = f"warning: the restore is sound, so step {row['step']} had a silent corruption"
            if row["alike"]:
                return f"{found}. That is undone"
            return (
                f"{found}, or the data, an argument or the number of ranks has changed its bits. "
                "If none has, look for state that the loop sets once, and does not save"
            )
        case "mismatch":
            return f"step {row['step']} gave other bits the second time. Going back to see why"
        case "rehearsal":
            return f"rehearsed a restore of step {row['step']}: the bits are the same"
        case "corruption":
            return (
                f"warning: silent corruption: step {row['step']} gave other bits the second "
                "time. Going back, and skipping nothing"
            )
        case "rollback":
            return (
                f"rolling back to step {row['step']}, and leaving out stream positions "
                f"{row['start']:,} to {row['end'] - 1:,} (see {row['report']})"
            )
        case "waiting":
            return f"node {row['node']} {_WAITING[row['reason']]}"
        case "decision" if row["kind"] == "resize" and row["step"] > 1:
            return (
                f"from step {row['step']}: the batch follows the ranks, and is "
                f"{row['world_size']}/{row['base']} of train.global_batch"
            )
        case "decision" if row["kind"] == "settings":
            changes = ", ".join(f"{key}={value}" for key, value in row["settings"].items())
            return f"from step {row['step']}: {changes}"
        case "interval":
            rule = _INTERVAL_RULES[row["rule"]].format(**row)
            return f"saving to {row['tier']} every {row['seconds']:,.1f} s ({rule})"
        case "skip":
            return (
                f"warning: step {row['step']} skips {row['tier']}: a save is still under way. "
                "Raise that tier's interval, or set it to auto"
            )
        case "warning":
            return f"warning: {row['message']}"
        case "profile":
            return _profile(row)
        case "sample":
            return "sample:\n" + "\n".join(f"  | {line}" for line in row["text"].split("\n"))
        case "unhealthy":
            return f"warning: {describe_incident(row)} (see {row['log']})"
        case "healthy":
            return f"node {row['node']} passes its health check again"
        case "leaving" if "reason" in row:
            return f"node {row['node']} is stopping, because of {row['reason']}"
        case "leaving":
            return f"node {row['node']} is stopping; a second Ctrl-C there skips the save"
        case "stop" if "planned" in row:
            return f"stopped at step {row['step']}, as train.stop_at asks. `ftgpt resume` goes on"
        case "stop" if "reason" in row:
            return describe_incident(row)
        case "stop" if row["step"]:
            return f"step {row['step']} is saved"
        case "finish":
            return f"finished at step {row['step']}, digest {row['digest']}"
    return None


def resumed(row: Row) -> str:
    source = f" ({row['source']})" if "source" in row else ""
    return f"resumed from step {row['step']}{source}"


def _data(row: Row) -> str:
    parts = [
        f"{epochs:.3g} epochs of {name or 'its corpus'}" for name, epochs in row["epochs"].items()
    ]
    text = f"the run takes {', '.join(parts)}"
    if row["tail"]:
        text += (
            "\nnote: it validates only on the end of its text. In a new run, "
            "data.val_split=spread holds out parts from all over it"
        )
    return text


def _origin(init_from: Row | None) -> str:
    if not init_from:
        return ""
    if "root" in init_from:
        return f" from step {init_from['step']} in {init_from['root']}"
    return f" from hf:{init_from['name']}"


def _profile(row: Row) -> str:
    step_s = sum(row["parts"].values())

    def line(name: str, seconds: float) -> str:
        return f"  {1e3 * seconds:9.1f} ms {seconds / step_s:4.0%}  {name[:_OPERATOR_NAME_WIDTH]}"

    return "\n".join(
        [
            f"profile of steps {row['first']} to {row['last']}; the traces are in {row['folder']}",
            f"a step takes {1e3 * step_s:.1f} ms on rank 0, where the host spends it on:",
            *(line(name, seconds) for name, seconds in row["parts"].items()),
            f"its kernels run for {1e3 * row['operators_s']:.1f} ms, mostly in:",
            *(line(name, seconds) for name, seconds in row["operators"].items()),
        ]
    )
