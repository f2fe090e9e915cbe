"""Fuzz our parsers with atheris, the coverage-guided fuzzer (`pip install atheris`).

Any input must give a result or a `HeurcacheError`, in little time and memory. One that does not is
a finding: it is saved in FOLDER/TARGET/findings with its traceback, and the exit status is 1. The
corpus stays in FOLDER/TARGET/corpus, so a second run builds on the first. Examples:

    python tools/check/fuzz.py /tmp/fuzz                      # every target, ten minutes each
    python tools/check/fuzz.py /tmp/fuzz tables --seconds 60
    python tools/check/fuzz.py /tmp/fuzz tables --replay /tmp/fuzz/tables/findings/KeyError-rows-80
"""

import argparse
import ast
import logging
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from tools.check.fuzz_targets import TARGETS, Target, allowing_our_errors

PACKAGE = Path(__file__).parents[2] / "heurcache"

# The limit for one input is on CPU time, not wall time, so a busy machine causes no false finding.
MAX_CPU_S = 10
MAX_MEMORY_MB = 2048
_MAX_INPUT_BYTES = 2**15
_MAX_WORD_LENGTH = 32

# This matches a short string, a number, a list of whole numbers or a name.
_TOKEN = re.compile(rb'"[^"\n]{0,40}"|-?[0-9]+(?:\.[0-9]+)?|\[[0-9, ]{0,80}\]|[A-Za-z_]\w{2,}')
# The fuzzer puts these values, which parsers often mishandle, in place of a token.
_EXTREME_VALUES = [
    *b'0 -1 1 0.5 1e999 1e-999 1e308 2147483648 NaN inf null true "" [] {} [[]] {"a":[]}'.split(),
    *(b"9" * digits for digits in (19, 400, 5000)),
    b'"\\ud800"',
    b"[" * 2000,
    "\N{SUPERSCRIPT TWO}\N{ARABIC-INDIC DIGIT THREE}".encode(),
]


class TooSlow(BaseException):
    """An input took too long. This is no `Exception`, so that a parser cannot swallow it."""


def _raise_too_slow(*_: object) -> NoReturn:
    raise TooSlow(f"over {MAX_CPU_S} s of CPU time")


def try_input(target: Target, data: bytes, path: Path, findings: Path) -> None:
    """Write `data` to `path` and parse it. If that goes wrong, save it in the folder `findings`."""
    path.write_bytes(data)
    signal.signal(signal.SIGPROF, _raise_too_slow)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        with allowing_our_errors():
            target.parse(path)
    except (Exception, TooSlow) as error:
        # Of the inputs that raise the same error at the same line, only the shortest is kept.
        saved = findings / _name_of_finding(error)
        if not saved.exists() or len(data) < saved.stat().st_size:
            saved.write_bytes(data)
            saved.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _name_of_finding(error: BaseException) -> str:
    """Name an error by its type and by the last line of heurcache that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    our_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(PACKAGE)]
    last = (our_frames or frames)[-1]
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"


def _dictionary(target: Target) -> list[bytes]:
    """Return the short string constants in the target's source code."""
    files: list[Path] = []
    for source in target.sources:
        place = PACKAGE / source
        files += [place] if place.is_file() else place.rglob("*.py")
    constants = {
        node.value
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    return sorted(text.encode() for text in constants if 0 < len(text) <= _MAX_WORD_LENGTH)


def _fuzz_in_this_process(target: Target, folder: Path, seconds: int) -> None:
    """This does not return, since libFuzzer ends the process when its time is up."""
    import atheris

    words = _dictionary(target)
    corpus, findings, input_file = folder / "corpus", folder / "findings", folder / "input"
    corpus.mkdir(parents=True, exist_ok=True)
    findings.mkdir(exist_ok=True)
    with atheris.instrument_imports(include=["heurcache"]):
        for number, seed in enumerate(target.seeds()):
            data = seed.encode() if isinstance(seed, str) else seed
            (corpus / f"seed-{number}").write_bytes(data)
        with allowing_our_errors():
            target.parse(corpus / "seed-0")  # This imports the parsers.

    def mutate(data: bytes, max_bytes: int, seed: int) -> bytes:
        """Half of the time, replace a whole token instead of changing single bytes.

        The syntax then stays valid, so the input reaches the checks that come after parsing.
        """
        rng = random.Random(seed)
        if rng.random() < 0.5 or not (tokens := list(_TOKEN.finditer(data))):
            return bytes(atheris.Mutate(data, max_bytes))
        token, word = rng.choice(tokens), rng.choice(words)
        replacement = rng.choice([rng.choice(_EXTREME_VALUES), word, b'"%s"' % word])
        return (data[: token.start()] + replacement + data[token.end() :])[:max_bytes]

    flags = [
        f"-max_total_time={seconds}",
        f"-rss_limit_mb={MAX_MEMORY_MB}",
        f"-max_len={_MAX_INPUT_BYTES}",
        "-print_final_stats=1",
        "-report_slow_units=3600",  # `try_input` reports slow inputs itself.
        f"-artifact_prefix={findings}/",
    ]
    atheris.Setup(
        [sys.argv[0], *flags, str(corpus)],
        lambda data: try_input(target, data, input_file, findings),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


def fuzz(name: str, folder: Path, seconds: int) -> bool:
    """Fuzz one target in a process of its own, say how it went, and return whether it is clean."""
    command = [sys.executable, __file__, str(folder), name, "--seconds", str(seconds), "--child"]
    cpu_before_s = _cpu_time_of_children_s()
    with tempfile.TemporaryFile("w+", errors="replace") as stream:
        status = subprocess.run(command, stdout=stream, stderr=stream, check=False).returncode
        stream.seek(0)
        log = stream.read()
    cpu_s = _cpu_time_of_children_s() - cpu_before_s
    inputs = _last_count(r"number_of_executed_units: (\d+)", log)
    edges = _last_count(r" cov: (\d+)", log)
    findings = sorted(path for path in (folder / name).glob("findings/*") if path.suffix != ".txt")
    print(f"{name}: {inputs} inputs, {cpu_s:.0f} CPU s, {edges} edges, {len(findings)} findings")
    for path in findings:
        print(f"  {path}")
    if status != 0:
        print(log[-2000:], end="")
    sys.stdout.flush()
    return status == 0 and not findings


def _cpu_time_of_children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _last_count(pattern: str, log: str) -> str:
    counts: list[str] = re.findall(pattern, log)
    return counts[-1] if counts else "no"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="wall time for each target")
    parser.add_argument("--replay", type=Path, help="parse this one input, without atheris")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"no target {min(unknown)}")
    logging.disable()
    if options.replay:
        with allowing_our_errors():
            TARGETS[names[0]].parse(options.replay)
    elif options.child:
        _fuzz_in_this_process(TARGETS[names[0]], options.folder / names[0], options.seconds)
    else:
        verdicts = [fuzz(name, options.folder, options.seconds) for name in names]
        sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
