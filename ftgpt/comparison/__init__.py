"""What `ftgpt compare` finds out about two runs, which it calls A and B.

results   Whether their metrics and their states are the same.
inputs    Why they may differ: their settings, decisions, tokens, software and code.
"""
