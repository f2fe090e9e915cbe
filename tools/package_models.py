"""Rebuild the shipped models from AMD's databases, and keep the old one where the new is worse.

    python tools/package_models.py --data DIR [gfx942.hcm ...]

Exit status: 0 done, 1 a model was refused or failed to build, 2 bad input.
"""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from heurcache.cli._output import BAD_INPUT, CHECK_FAILED, complain, say
from heurcache.errors import HeurcacheError, InvalidInput, ModelCorrupt
from heurcache.model.package import read_file, unpack
from heurcache.ranking.verification import save
from heurcache.training.loop import require_torch
from heurcache.training.manifest import Entry, build, objections, read_manifest
from heurcache.tuning.pools import run_tasks

TOOLS = Path(__file__).resolve().parent


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="build only these files; wildcards work")
    add("--data", type=Path, required=True, metavar="DIR", help="see docs/reference/models.md")
    add("--manifest", type=Path, default=TOOLS / "models.toml", metavar="FILE")
    add("-o", "--output", type=Path, default=TOOLS.parent / "models", metavar="DIR")
    add("--workers", type=int, default=1, metavar="N", help="local processes, one core each")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster whose workers see the same DIR")
    add("--force", action="store_true", help="replace a model even if it scored better")
    try:
        return _rebuild(parser.parse_args(arguments))
    except HeurcacheError as error:
        complain(f"error: {error}")
        return BAD_INPUT


def _rebuild(options: argparse.Namespace) -> int:
    entries = _chosen(read_manifest(options.manifest, options.data.absolute()), options.names)
    if options.workers < 1:
        raise InvalidInput("--workers must be 1 or more")
    if options.scheduler is None:
        require_torch()
        for entry in entries:
            entry.paths([*entry.data, *entry.related, *entry.extra_data])
    complain(f"building {', '.join(entry.name for entry in entries)}")
    status = 0
    for done in run_tasks(build, entries, scheduler=options.scheduler, workers=options.workers):
        if done.error is not None:
            say(f"{done.item.name}: failed: {done.error}")
            status = CHECK_FAILED
        elif not _offer(done.value, options.output / done.item.name, options.force):
            status = CHECK_FAILED
        sys.stdout.flush()
    return status


def _chosen(entries: list[Entry], patterns: list[str]) -> list[Entry]:
    def matches(entry: Entry, pattern: str) -> bool:
        return fnmatchcase(entry.name, pattern.removesuffix(".hcm") + ".hcm")

    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            names = ", ".join(entry.name for entry in entries)
            raise InvalidInput(f"the manifest has no model {pattern}; it has {names}")
    wanted = patterns or ["*"]
    return [entry for entry in entries if any(matches(entry, pattern) for pattern in wanted)]


def _offer(data: bytes, path: Path, force: bool) -> bool:
    """Put the model at `path` unless there is a reason not to, and say which happened."""
    new, old = unpack(data), None
    if path.exists() and not force:
        try:
            old = unpack(read_file(path)).metadata
        except ModelCorrupt as error:
            complain(f"note: nothing to compare with in {path}: {error}")
    if reasons := objections(new.metadata, len(data), old):
        say(f"{path.name}: refused: {'; '.join(reasons)}")
        return False
    save(new, path.parent)
    say(f"{path.name}: written, {len(data):,} bytes")
    for entry in new.metadata.held_out:
        say(f"  {entry['data']}: {entry['summary']}")
    return True


if __name__ == "__main__":
    sys.exit(main())
