"""Converting many steps, for the server and for `batch`.

A job has one item for each step. Jobs are recorded in SQLite, so they survive a crash, and each attempt at an item runs
in a worker process of its own.
"""
