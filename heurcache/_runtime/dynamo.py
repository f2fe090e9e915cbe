"""Stops torch.compile from tracing this package, without importing torch.

If Dynamo, the tracer behind torch.compile, traced our code, it would rewrite our numpy calls as
torch calls and freeze the cache's answers into its graph. We add our files to its skip list
instead, where onnxruntime's files already are. Dynamo then breaks the graph at each call into this
package and runs the call with real values. This slows no call.

The public way to opt out is `torch.compiler.disable`. It needs torch, it costs more than a
remembered ranking does, and it would have to wrap every entry point and every lazy attribute.
"""

import os
import sys

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# These parts of `dispatch` put a convolution of tensors into the graph, so Dynamo must trace them.
_TRACED = ("dispatcher.py", "pytorch")


class _DynamoImportWatcher:
    """An import finder that imports nothing; it only watches.

    Dynamo imports many more modules after it has loaded its rules. The first of those imports is
    our chance to add this package to its skip list.
    """

    _skip_list_extended = False

    def find_spec(self, *_: object) -> None:
        rules = None if self._skip_list_extended else sys.modules.get("torch._dynamo.trace_rules")
        if rules is not None and hasattr(rules, "_recompile_re"):
            self._skip_list_extended = True
            rules.SKIP_DIRS.extend(_files_and_folders_to_skip())
            rules._recompile_re()  # noqa: SLF001


def keep_dynamo_out() -> None:
    """Add this package to Dynamo's skip list now if Dynamo is loaded, or else when it loads."""
    watcher = _DynamoImportWatcher()
    watcher.find_spec()
    sys.meta_path.insert(0, watcher)


def _files_and_folders_to_skip() -> list[str]:
    dispatch = os.path.join(_PACKAGE, "dispatch")
    not_skipped = ("dispatch", *_TRACED)
    with os.scandir(_PACKAGE) as in_package, os.scandir(dispatch) as in_dispatch:
        entries = [*in_package, *in_dispatch]
    return [entry.path for entry in entries if entry.name not in not_skipped]
