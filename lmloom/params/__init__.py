"""params.yaml: its keys, and how it is read.

`schema`, `sources` and `operations` declare the keys, as `trainer.settings` does for `model` and `train`. `load` reads
the file, `validate` checks it, and `reference` generates the docs page and the JSON Schema from the same classes.
"""
