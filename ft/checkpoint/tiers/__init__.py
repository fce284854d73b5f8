"""The three places in which a checkpoint is kept.

memory    Files in this node's RAM.
peer      Sending each shard to the next node's RAM.
storage   Checkpoints in a folder or on S3: listing, reading, committing and deleting them.
backends  The few file operations that `storage` needs, and how a folder does them.
s3        How S3 does them.
"""
