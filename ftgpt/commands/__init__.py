"""One module for each subcommand of `ftgpt`. Each parses its arguments and prints its result.

`ftgpt/cli.py` lists the commands and says what they do. A module has its command's name, except
that `ftgpt eval` is evaluate.py, and `ftgpt train` is train.py at the top of the repository.
"""
