"""The only caller of DVC, through its command line and its public API.

The flows call `commands`, which runs `python_api` in a child process. `cache` reads DVC's cache for cleaning.
"""
