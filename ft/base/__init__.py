"""What every package needs. `data` and `gpt` may import this part of `ft`, and no other.

errors       The exit statuses, and the errors that end a run without a restart.
durable      Writing a file so that it is either complete or absent.
checksums    A JSON file with a checksum.
lease        Lets one process do some work while the others wait.
retry        Trying a call again. `remote` tells a server's outage from a wrong name.
credentials  Hiding the passwords and tokens in URLs.
cursor       The position in the training data.
call_order   The order in which a training loop must make its calls.
faults       The faults that a test can inject.
ranks        What the lower layers need from the group of ranks.
streams      Output that can neither fail nor block.
"""
