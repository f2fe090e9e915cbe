"""Readers for the files that other autotuners write.

To support another tuner, write a module that defines its `Tuner`, and add it to `detection.TUNERS`.
"""
