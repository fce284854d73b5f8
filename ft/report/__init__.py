"""Shows a run's curves, and where its wall time went. It reads only the logs, so any loop will do.

A log may have millions of rows. Each is read once, and only a few numbers of it are kept.
Nothing here imports torch, which would take longer than the rest of a report.

status.py    Says where a run is now, from the ends of its logs.
steps.py     Reads the metrics into arrays, and thins each metric to the points that a chart shows.
run_events.py Reads the events that matter, and adds what the logs only imply.
ledger.py    Assigns each second of the run to one use, such as useful steps or restart.
summary.py   Formats the result as a few lines of text.
charts.py    Lays out the charts of metrics by step, for one run or for two.
timeline.py  Lays out the chart of the job and its nodes over time.
page.py      Fills the HTML pages in templates/.
units.py     Formats times.
"""
