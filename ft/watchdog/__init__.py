"""Finds ranks that hang.

heartbeat   what each worker publishes: its phase, and a counter of its progress
timeouts    how long each phase may go without progress
monitor     compares the heartbeats with the timeouts; the launcher calls it
hang_dump   a worker's stacks and recent collectives, which show who waits for whom
torchrun    makes each worker watch itself, when torchrun has started it
"""
