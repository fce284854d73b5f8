"""How the launchers of several nodes form a group, and agree on why it ended.

membership       `Cluster`: takes this launcher from one group to the next. Read it first.
rounds           the keys that the launchers write for each group
rendezvous       runs one of torchelastic's rendezvous
node_monitor     watches the other nodes while the group trains
agreement        collects the nodes' reports, and agrees on one restart plan
failure_budget   how often this node may still fail before it is left out
election         picks the launcher that prepares the run folder
store            JSON values in a c10d store, in a folder or on a TCP server
folder_store     the c10d store in a folder
network          pings, and the servers that a node runs
addresses        where this node listens
"""
