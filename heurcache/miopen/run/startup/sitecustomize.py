"""Python imports this at the start of each process under `heurcache run`.

It arranges for the hook to be enabled when the process has imported torch, and then runs the
`sitecustomize` that Python would have found without it. Until then it imports nothing of heurcache,
and it must load in any Python from 3.8 on, since the job may use several.
"""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every process.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _TorchWatcher:
    """An import finder that lets the others find torch, and acts once torch has loaded."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "__dict__") and hasattr(loader, "exec_module"):
            load = loader.exec_module

            def load_and_hook(module: ModuleType) -> None:
                del loader.exec_module
                load(module)
                self._enable_hook()

            loader.exec_module = load_and_hook
        return spec

    def _enable_hook(self) -> None:
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        try:
            from heurcache.miopen.run.in_job import start

            start(self._settings)
        except Exception as error:
            message = f"{sys.executable} cannot start heurcache ({error!r}), so Find runs as usual"
            _warn_once(self._settings["tally"], message)


def _warn_once(tally: str, message: str) -> None:
    """As `TallyWriter.on_warning`, which may be just what cannot be imported."""
    try:
        os.close(os.open(os.path.join(tally, "warned"), os.O_CREAT | os.O_EXCL))
        if sys.__stderr__ is not None:
            os.write(2, f"heurcache: warning: {message}\n".encode(errors="replace"))
    except OSError:
        pass


def _wait_for_summary(reporter: dict[str, int]) -> None:
    descriptor = reporter["descriptor"]
    try:
        # The program may have closed the socket, and opened a file under the same number.
        if os.getpid() == reporter["pid"] and os.fstat(descriptor).st_ino == reporter["inode"]:
            os.write(descriptor, b".")
            os.read(descriptor, 1)
    except OSError:
        pass


def _run_the_users_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)  # The import system expects one there.


def _main() -> None:
    if text := os.environ.get("HEURCACHE_RUN"):
        settings = json.loads(text)
        sys.meta_path.insert(0, _TorchWatcher(settings))
        if "reporter" in settings:  # Registered first, it runs after all other exit handlers.
            atexit.register(_wait_for_summary, settings["reporter"])
    _run_the_users_sitecustomize()


if __name__ == "sitecustomize":
    _main()
