"""A convolution dispatcher: it runs the model's pick, survives a hung kernel, and keeps a profile."""

from heurcache.dispatch.kernel import Kernel

__all__ = ["Kernel"]
