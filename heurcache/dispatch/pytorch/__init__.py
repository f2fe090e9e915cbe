"""The dispatcher's interface to torch.

torch.compile traces this folder and `dispatcher.py`, and skips the rest of heurcache.
"""
