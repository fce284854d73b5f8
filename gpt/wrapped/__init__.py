"""Any causal language model of `transformers`, as a `gpt.Model`.

The library defines, names, loads and saves the model. No code here knows a family by its name:
what a family can do is found out by running it, in `probes.py`.

Importing a file of this package imports `transformers`, which takes seconds. Only the runs that
use it may do so.
"""

import os

# By default the library downloads kernels from the Hub and runs them, if it finds any that fit.
os.environ["USE_HUB_KERNELS"] = "0"
