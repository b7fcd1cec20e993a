"""Numbered, immutable versions of a model in a store, and the pointer to the version in production.

`versions` stores and checks files, `index` hands out the numbers, `pointer` promotes and rolls back, and `hub` uploads.
"""
