"""`ftgpt report RUN`: prints where a run's time went, and writes an HTML page about the run."""

import argparse
from pathlib import Path

from ft.base.errors import Exit
from ft.records.run_dir import RunDir
from ft.report import page, summary
from ft.report.ledger import Ledger


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Shows where a run's time went, and draws its curves. "
        "The run may be live, or may have crashed."
    )
    parser.add_argument("run", help="a run's folder")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the page to write; RUN/report.html by default"
    )
    args = parser.parse_args()
    run = RunDir(args.run)
    page_file = args.out or run.path / "report.html"

    ledger = Ledger.of(run)
    print(summary.text(run, ledger))
    page.write(page_file, page.render(run, ledger))
    print(f"\nThe page is {page_file}")
    return Exit.FINISHED
