"""The only caller of DVC, through its command line and its public API."""
