"""`--measure`: time an engine's own MoE kernel on this machine's GPU, and keep the fastest rows.

`run.py` does one layer from start to end. `tuner.py` decides what to time, out of the
configurations of `candidates.py`, and `log.py` keeps the results on disk. None of these touches a
GPU. That is left to a worker process (`worker.py`), which imports `bench.py`, `tensors.py` and one
engine's adapter. Only those modules import PyTorch or an engine.
"""
