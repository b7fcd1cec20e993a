"""The six stages. Each is a function `run`, from one typed input to one typed result, and knows no orchestrator.

`inputs.py` builds each input from params.yaml and the snapshot. `stage.py` runs a stage and records how it ended.
"""
