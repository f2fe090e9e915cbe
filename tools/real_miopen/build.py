"""Set up Debian's build of MIOpen so that it runs with no GPU, for the tests and benchmarks.

    python tools/real_miopen/build.py FOLDER
    HEURCACHE_REAL_MIOPEN=FOLDER pytest tests/miopen

It needs a Debian machine on x86-64 with g++. It downloads about 20 MB of Debian sid's packages from
the mirror in the machine's own apt settings and unpacks them in FOLDER. It installs nothing.
"""

import argparse
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
LIBRARIES = "root/usr/lib/x86_64-linux-gnu"

MIOPEN_PACKAGES = ("libmiopen1", "libmiopen-dev", "libamdhip64-dev")
# sid's MIOpen needs sid's own C and C++ libraries. It needs Boost too, but the names of Boost's
# packages hold a version, so we ask apt for those.
LIBRARY_PACKAGES = ("libc6", "libstdc++6", "libgcc-s1", "libbz2-1.0", "libsqlite3-0", "libzstd1")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    """Run a command, and end this program with the command's messages if it fails."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def debian_mirror() -> str:
    """Return the mirror from which this machine takes its own Debian release."""
    release = re.search(r"VERSION_CODENAME=(\w+)", Path("/etc/os-release").read_text())
    sources = output_of(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    )
    for suite, mirror in map(str.split, sources.splitlines()):
        if release and suite in (release[1], "stable", "testing", "unstable", "sid"):
            return mirror
    raise SystemExit("the apt settings of this machine name no Debian mirror")


def unpack_packages(root: Path) -> None:
    """Download the packages with an apt state of our own, and unpack them in `root`."""
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial", "no-parts"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(
            f"deb [signed-by={KEYRING}] {debian_mirror()} sid main\n"
        )
        settings = [
            f"-oDir::State={state}",
            f"-oDir::State::status={state / 'status'}",
            f"-oDir::Cache={state}",
            f"-oDir::Etc::sourcelist={state / 'sources.list'}",
            f"-oDir::Etc::sourceparts={state / 'no-parts'}",
        ]
        output_of("apt-get", *settings, "update", "--error-on=any")
        dependencies = output_of("apt-cache", *settings, "depends", "libmiopen1")
        boost = re.findall(r"Depends: (libboost\S+)", dependencies)
        output_of(
            "apt-get", *settings, "download", *MIOPEN_PACKAGES, *LIBRARY_PACKAGES, *boost, cwd=state
        )
        for package in state.glob("*.deb"):
            output_of("dpkg-deb", "--extract", package, root)


def compile_cpp(folder: Path, output: str, *arguments: str | Path) -> None:
    headers = folder / "root/usr/include"
    options = ("-std=c++17", "-O1", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-idirafter", headers)
    output_of("g++", *options, "-o", output, *arguments, cwd=folder)


def build_stand_in(folder: Path, miopen: Path) -> None:
    """Build one library with every GPU function that MIOpen imports, under each library's name."""
    imported = re.findall(
        r"(?m) U ((?:hip|rocblas_|roctx)\w+)(?:@(\S+))?$", output_of("nm", "-Du", miopen)
    )
    # By default each function only reports success. These definitions are weak, so any that
    # hip_stand_in.cpp has take their place.
    (folder / "succeed.cpp").write_text(
        "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name, _ in imported)
    )
    names_by_version: dict[str, str] = defaultdict(str)
    for name, version in imported:
        if version:
            names_by_version[version] += f"{name}; "
    (folder / "versions.map").write_text(
        "".join(f"{version} {{ global: {names}}};\n" for version, names in names_by_version.items())
    )
    sources = (SOURCES / "hip_stand_in.cpp", "succeed.cpp")
    compile_cpp(folder, "stand_in.so", "-shared", *sources, "-Wl,--version-script=versions.map")
    for name in re.findall(r"\[(lib(?:amdhip|roc)\S+)\]", output_of("readelf", "-d", miopen)):
        (miopen.parent / name).unlink(missing_ok=True)
        (miopen.parent / name).hardlink_to(folder / "stand_in.so")


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    unpack_packages(folder / "root")
    miopen = folder / LIBRARIES / "libMIOpen.so.1"
    build_stand_in(folder, miopen)
    compile_cpp(folder, "no_compiler.so", "-shared", SOURCES / "no_compiler.cpp")
    # MIOpen's own imports are resolved when sid's loader starts the driver, and not before.
    compile_cpp(folder, "driver", SOURCES / "driver.cpp", miopen, "-Wl,--allow-shlib-undefined")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder.resolve()
    build(folder)
    print(f"HEURCACHE_REAL_MIOPEN={folder}")


if __name__ == "__main__":
    main()
