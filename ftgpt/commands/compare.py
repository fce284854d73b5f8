"""`ftgpt compare A B`: says whether two runs are equal, and where and why they differ."""

import argparse
from pathlib import Path

from ft.base.errors import InputError
from ft.records import scores
from ft.report import page, summary
from ft.report.units import printable
from ftgpt.comparison import inputs, results


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Finds the first step and the settings in which two runs differ. The status "
        "is 0 if they are equal, 1 if they are not, and 2 if that cannot be told."
    )
    parser.add_argument("a", metavar="A", help="a run's folder")
    parser.add_argument("b", metavar="B", help="another run's folder")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="also write a page with both runs' curves"
    )
    args = parser.parse_args()
    try:
        return compare(results.Run(args.a), results.Run(args.b), args.out)
    except OSError as error:  # elsewhere this is status 1, which here means that the runs differ
        raise InputError(str(error)) from error


def compare(a: results.Run, b: results.Run, page_file: Path | None) -> int:
    given = inputs.compare(a.dir, b.dir)
    # Losses on different numbers of held-out sequences differ even if the weights do not.
    ignored = ("val_loss",) if "eval.sequences" in given.operational else ()
    result = results.compare(a, b, ignored)

    headline, *details = result.lines
    runs = [
        f"{label} is {run.dir.path}: {summary.state(run.history)}. {summary.origin(run.history)}"
        for label, run in (("A", a), ("B", b))
    ]
    scored = [f"A, {each}" for each in scores.read(a.dir)]
    scored += [f"B, {each}" for each in scores.read(b.dir)]
    lines = [headline, "", *runs, *details, *given.lines(), *(["", *scored] if scored else [])]
    lines = [printable(line.rstrip()) for line in lines]
    print("\n".join(lines))
    if page_file:
        names = [str(a.dir.path), str(b.dir.path)]
        steps = [a.history.steps, b.history.steps]
        page.write(page_file, page.render_comparison(names, steps, lines, result.first_step))
        print(f"\nThe page is {page_file}")
    return result.verdict
