"""From sources to records: reading, recognizing, filtering, splitting and deduplicating."""
