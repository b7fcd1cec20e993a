"""The Prefect flow, which asks DVC for one stage at a time."""
