"""The Python API, which the command line is a thin layer over. Only `run` needs a flow."""
