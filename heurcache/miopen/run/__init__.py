"""`heurcache run`: the hook for an unchanged program and its child processes.

`launch` replaces itself with the program. Each Python process of the job then imports
startup/sitecustomize.py, which calls `in_job.start` once that process has imported torch. The
processes write what they did to a shared `tally`, which a reporter process sums up at the end.
"""
