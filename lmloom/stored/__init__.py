"""The files that outlive a process, as types. Each format has a version, and reads its earlier versions.

It imports no pydantic, since the trainer reads these formats on a bare GPU node.
"""
