# 5 MB of Python from the installed torch: real text that needs no download.
source: torch
