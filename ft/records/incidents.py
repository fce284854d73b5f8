"""Which events are incidents, and a line of text for each. The report, status and W&B use them."""

import collections

from ft.records.jsonl import Row

# Each incident's event, with a template for its fields.
TEMPLATES = {
    "failure": "rank {rank} on {node} {cause}",
    "hang": "rank {rank} on {node} {cause}",
    # No log has this event. The report adds it where a group started and the last had not ended.
    "crash": "the previous group ended without logging why, as when the whole job is killed",
    "straggler": "rank {rank} on {node} is slow",
    "spike": "step {step}: {reason}",
    "corruption": "step {step} gave different bits the second time",
    "rollback": "back to step {step}, without the positions from {start} to before {end}",
    "resize": "the number of ranks goes from {before} to {world_size}",
    "stop": "saved step {step} on request",
}


def is_failed_audit(row: Row) -> bool:
    """Return whether the row is an audit's finding, and not that of a spike's triage."""
    return row["event"] == "corruption" and "cause" in row


def describe(row: Row) -> str:
    """Fill in an incident's template. A field that the row lacks is shown as `?`."""
    fields = collections.defaultdict(lambda: "?", row)
    if is_failed_audit(row):
        culprit = "; rank {rank} on {node} is at fault" if "rank" in row else ""
        return ("the audit of step {step} failed: {cause}" + culprit).format_map(fields)
    return TEMPLATES[row["event"]].format_map(fields)
