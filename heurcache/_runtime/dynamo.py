"""Keeps torch.compile from tracing this package, without importing torch or slowing any call.

Dynamo would rewrite our numpy as torch, and freeze the cache's answers into its graph. Told to skip
our files, as it skips onnxruntime's, it breaks the graph there and runs each call with real values.
Its public switch, `torch.compiler.disable`, needs torch, costs more than a remembered ranking, and
would be needed on every entry and every lazy attribute.
"""

import os
import sys

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# What in `dispatch` puts a convolution of tensors into the graph, and so must be traced.
_TRACED = ("dispatcher.py", "pytorch")


class _Watch:
    """An import finder that finds nothing. Dynamo imports much more after its rules."""

    _told = False

    def find_spec(self, *_: object) -> None:
        rules = None if self._told else sys.modules.get("torch._dynamo.trace_rules")
        if rules is not None and hasattr(rules, "_recompile_re"):
            self._told = True
            rules.SKIP_DIRS.extend(_files_and_folders_to_skip())
            rules._recompile_re()  # noqa: SLF001


def keep_dynamo_out() -> None:
    """Tell Dynamo now if it is loaded, or else as it loads."""
    watch = _Watch()
    watch.find_spec()
    sys.meta_path.insert(0, watch)


def _files_and_folders_to_skip() -> list[str]:
    dispatch = os.path.join(_PACKAGE, "dispatch")
    with os.scandir(_PACKAGE) as top, os.scandir(dispatch) as below:
        return [one.path for one in (*top, *below) if one.name not in ("dispatch", *_TRACED)]
