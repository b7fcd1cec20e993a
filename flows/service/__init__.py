"""Keeps Prefect running around the flow.

`prefect_server` finds or starts a server for one run, `up` keeps a server and a worker running for a schedule, and
`recovery` resubmits the runs that died.
"""
