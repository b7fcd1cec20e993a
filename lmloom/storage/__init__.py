"""Where files that outlive a run are kept: a folder, or a prefix on S3."""
