"""This package starts ranks, supervises them, and ends them.

`fork.py`, `launch.py` and `mpirun.py` are the entry points, and each runs the loop of
`supervisor.py` in the parent process. `rank_hooks.py` is the part that runs in the ranks.
"""
