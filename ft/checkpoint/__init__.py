"""Checkpoints that are saved while training goes on, and restored on any number of ranks.

A *snapshot* is a copy of the training state after one step. Each rank copies its own *shard* of
it. The same bytes go to up to three *tiers*:

    memory    this node's RAM       survives the death of every process
    peer      the next node's RAM   survives the loss of a node
    disk      a folder, or S3       survives the loss of all nodes; also called "storage"

Saving
    checkpointer    What the training loop calls. It keeps all ranks in step. Start here.
    tier            What a rank tracks for any tier: its thread, its save, and its votes.
    staging         Copies a rank's tensors into a buffer, on a background thread.
    slots           The pool of those buffers, and how much RAM it needs.
    storage_writer  Writes the shards to storage, and then commits them with a manifest.
    retention       Deletes the checkpoints that are no longer needed.
    interval        Chooses how often to save, when the interval is `auto`.
Restoring
    catalog         Which checkpoints there are, and the order in which to try them.
    restore         Finds the newest step that is complete in some tier, and loads it.
    reshard         Sends each rank its rows, when the number of ranks may have changed.
    rollback_target Chooses the step that a rollback goes back to.
    weights         Loads only the model's weights, for a new run or an export.
    digest          Hashes a stored checkpoint, on all ranks together.
Shared
    parts           What a loop may hand in as its state.
    waiting         Keeps the heartbeat going while a rank waits for another's transfer.
    ownership       Which run folder a `checkpoint.dir` belongs to.
    config          The `checkpoint.*` keys.
    tiers/          Reading and writing in each tier.
    format/         What the files hold.

Why not torch.distributed.checkpoint (DCP)? Its default format has no checksums, so a flipped bit
loads without an error. It does not sync its metadata's content or its folder, so a power cut can
lose a checkpoint that looked complete. And it unpickles on load. We also need one serialized buffer
that is refreshed in place and serves all three tiers. So we write the files ourselves, as
safetensors with DCP's sharding metadata, and DCP's `HuggingFaceStorageReader` can read them.
"""
