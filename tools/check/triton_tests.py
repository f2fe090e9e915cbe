"""Run Triton's own autotuner tests against `heurcache.triton.autotune`.

    python tools/check/triton_tests.py SOURCE [PYTEST OPTIONS...]

SOURCE is Triton's `test_autotuner.py`, a checkout of Triton, or its source distribution as a tar or
zip archive. Use the version of Triton that is installed. The tests run twice: as they are, and with
`triton.autotune = heurcache.triton.autotune`. Without a GPU they run in Triton's interpreter.

Exit status: 0 if every test that passes with Triton's autotuner passes with heurcache's, 1 if one
does not, and 2 if the tests cannot be found or none of them exercises heurcache.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TEST_FILE = "test/unit/runtime/test_autotuner.py"
ROOT = Path(__file__).resolve().parents[2]
PLUGIN = "tools.check.triton_plugin"

Results = dict[str, dict[str, Any]]


class CannotRun(Exception):
    pass


def read_tests(source: Path) -> bytes:
    """Return the content of Triton's test file. Nothing else is taken out of an archive."""
    if source.is_dir():
        if path := next(source.glob(f"**/{TEST_FILE}"), None):
            return path.read_bytes()
    elif source.suffix == ".py":
        return source.read_bytes()
    elif tarfile.is_tarfile(source):
        with tarfile.open(source) as tar:
            for member in tar:
                if member.name.endswith(TEST_FILE) and (stream := tar.extractfile(member)):
                    return stream.read()
    elif zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                if name.endswith(TEST_FILE):
                    return archive.read(name)
    raise CannotRun(f"{source}: it is not a Python file, and does not contain {TEST_FILE}")


def run_tests(folder: Path, autotuner: str, options: Sequence[str]) -> Results:
    """Run the tests in a new process, and return what the plugin noted about each."""
    results = folder / f"{autotuner}.json"
    search_path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    command = [sys.executable, "-m", "pytest", "-q", "-p", PLUGIN, "-p", "no:cacheprovider"]
    command += [f"--autotuner={autotuner}", f"--results={results}", *options]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if run.returncode > 1 or not results.exists():  # pytest's status 1 means that a test failed.
        raise CannotRun(f"pytest could not run the tests:\n{run.stdout}{run.stderr}")
    outcomes: Results = json.loads(results.read_text())
    return outcomes


def report(triton: Results, heurcache: Results) -> int:
    """Print each test's two outcomes, and return the exit status."""
    print(f"{'Triton':9}{'heurcache':11}test")
    for name, ours in heurcache.items():
        note = "" if ours["decorated"] else " (it never reaches triton.autotune)"
        print(f"{triton[name]['outcome']:9}{ours['outcome']:11}{name}{note}")
    expected = [name for name in triton if triton[name]["outcome"] == "passed"]
    compared = [name for name in expected if name in heurcache and heurcache[name]["decorated"]]
    broken = [name for name in expected if heurcache.get(name, {}).get("outcome") != "passed"]
    for name in broken:
        print(f"\n{name}:\n{heurcache.get(name, {}).get('details', 'It did not run.')}")
    print(f"\n{len(compared)} tests use triton.autotune and pass with Triton's autotuner.")
    print(f"{len(broken)} of them fail with heurcache's.")
    if broken:
        return 1
    return 0 if compared else 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="Triton's test file, checkout or source archive")
    arguments, options = parser.parse_known_args(argv)
    try:
        with tempfile.TemporaryDirectory() as name:
            # The copy runs without Triton's conftest.py, which assumes a GPU.
            folder = Path(name)
            (folder / "test_autotuner.py").write_bytes(read_tests(arguments.source))
            triton = run_tests(folder, "triton", options)
            return report(triton, run_tests(folder, "heurcache", options))
    except (CannotRun, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
