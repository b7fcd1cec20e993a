"""From token shards to batches: the order of the documents, and how they are packed into rows."""
