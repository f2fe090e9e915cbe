"""Download the newest wheels of vLLM and SGLang, which hold the serving models' training data.

    python tools/fetch_wheels.py DIR
    python tools/package_models.py --data DIR --force 'any.*'

The wheels go to DIR/wheels, and replace any earlier ones there. Nothing is installed or run, so
this works on any platform and needs no GPU. Exit status: 0 done, 1 pip failed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ENGINES = ("vllm", "sglang")
# The engines publish wheels only for Linux. These options make pip take them on any machine.
_PYTHON_VERSION = "3.11"
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 50)]


def download(folder: Path) -> bool:
    """Have pip put both wheels in `folder`, and say whether it did."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={_PYTHON_VERSION}", f"--dest={folder}"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    return subprocess.run([*command, *ENGINES], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DIR")
    folder = parser.parse_args().data / "wheels"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not download(Path(scratch)):
            return 1
        for wheel in Path(scratch).glob("*.whl"):
            # The manifest's patterns must each match one file.
            for earlier in folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                earlier.unlink()
            print(f"wrote {wheel.replace(folder / wheel.name)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
