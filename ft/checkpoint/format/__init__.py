"""What a checkpoint's files hold. The format is the same in every tier.

state     Splits the `state_dict`s into tensors and other values.
shards    The file that holds one rank's rows of the tensors.
manifest  The JSON file that holds the other values, and each shard's size and checksum.
"""
