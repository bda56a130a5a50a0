"""The `dsh batch` front end, which runs many tasks on this machine or on a Dask cluster.

A task is one line of the input file: a prompt and its settings.
"""
