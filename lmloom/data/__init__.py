"""From sources to records, and from records to tokens."""
