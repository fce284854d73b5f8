"""Starts a job's workers, and restarts them after a failure. Read `agent` first.

agent             `launch`, and the restart loop
attribution       which rank or node caused a failure, and which nodes go on
hang_search       leaves nodes out in turn, if hangs repeat and have no culprit
coordinator       what the restart loop needs to know about the other nodes
exit_status       turns the last restart plan into a status or an error
health            keeps this node out until it passes the site's own test
last_resort       ends a launcher that was asked to stop, and is stuck in a system call
node              how a launcher is known to the others
outage            waits for a run folder that is full, read-only or away
progress          follows the run's logs, and counts the restarts that are left
shell_command     runs a command of the user's, with a time limit
stop              turns signals into a request to stop
local/            this node's processes
cluster/          how the launchers of several nodes form a group, and agree on why it ended
"""
