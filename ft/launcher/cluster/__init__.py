"""How the launchers of several nodes form a group, and agree on why it ended.

protocol         takes this launcher from one group to the next. Read it first.
world            the clock, the store and the network, which the protocol is given
cluster          runs the protocol with the real ones
rounds           the keys that the launchers write for each group
meeting          which of the nodes that have come are the next group
node_monitor     watches the other nodes while the group trains
agreement        collects the nodes' reports, and agrees on one restart plan
failure_budget   how often this node may still fail before it is left out
election         picks the launcher that prepares the run folder
store            signed JSON values, in a `folder_store` or a `tcp_store`
pings            asks whether another launcher is alive
signing          the secret that both of those are signed with
network          the c10d servers that a node runs
addresses        where this node listens
"""
