"""One node's processes.

workers         all of this node's workers, as the launcher sees them
worker          what runs inside one worker, around the user's function
standbys        the processes that wait, warmed up, to become the next workers
standby_worker  what runs inside one of those
worker_process  a worker's or a standby's process, and its links to the launcher
child           a process that starts quickly, and dies with its parent
fork_server     the process from which the children are forked
host_memory     how much memory is left, and whether the kernel has killed for it
out_of_memory   recognises a worker that ran out of memory
single_node     the `Coordinator` of a job that has no other node
"""
