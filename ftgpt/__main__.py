"""`python -m ftgpt COMMAND ...`, which is the same as `ftgpt COMMAND ...`."""

import sys

from ftgpt import cli

if __name__ == "__main__":
    sys.exit(cli.main())
