"""`lmloom up`: the Prefect server and worker that run a schedule, and the recovery of runs that died."""
