"""Fuzz our parsers with atheris, the coverage-guided fuzzer (`pip install atheris`).

Any input must give a result or a `HeurcacheError`, in little time and memory. One that does not is
a finding: it is saved in FOLDER/TARGET/findings with its traceback, and the exit status is 1. The
corpus stays in FOLDER/TARGET/corpus, so a second run goes on from the first. Examples:

    python tools/check/fuzz.py /tmp/fuzz                      # every target, ten minutes each
    python tools/check/fuzz.py /tmp/fuzz tables --seconds 60
    python tools/check/fuzz.py /tmp/fuzz tables --replay /tmp/fuzz/tables/findings/KeyError-rows-80
"""

import argparse
import ast
import hashlib
import io
import json
import logging
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import traceback
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

# heurcache is imported inside functions, since atheris instruments a module as it is imported.
ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"

MOST_CPU_S = 10  # For one input. It is not wall time, so a busy machine finds nothing false.
MOST_MEMORY_MB = 2048
_BREAK = b"\n-member-\n"
_TOKEN = re.compile(rb'"[^"\n]{0,40}"|-?[0-9]+(?:\.[0-9]+)?|\[[0-9, ]{0,80}\]|[A-Za-z_]\w{2,}')
_EXTREMES = [
    *b'0 -1 1 0.5 1e999 1e-999 1e308 2147483648 NaN inf null true "" [] {} [[]] {"a":[]}'.split(),
    *(b"9" * digits for digits in (19, 400, 5000)),
    b'"\\ud800"',
    b"[" * 2000,
    "\N{SUPERSCRIPT TWO}\N{ARABIC-INDIC DIGIT THREE}".encode(),
]
_KEYS = [
    "4-9-9-3x3-2-7-7-8-0x0-1x1-1x1-0-NCHW-FP16-F",
    "192-10-290-290-3x3x3-256-8-288-288-1-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-F",
    "2x64x56x56x1x3x3x1x64x8x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF",
    "MIOpenDriver convfp16 -n 8 -c 4 -H 9 -W 9 -k 2 -y 3 -x 3 -g 2 --in_layout NHWC -m conv -F 1",
]
_LOG = f"""MIOpen(HIP): Command [LogCmdConvolution] ./bin/{_KEYS[3]}
convbfp16 -n 8 -c 4 -H 9 \\
  -W 9 -k 2 --spatial_dim 3 --in_d 4 -m trans -F 0
./bin/MIOpenDriver bnormfp16 -n 8 -c 2
{_KEYS[0]}=GemmFwd1x1:0.5,128,miopenConvolutionFwdAlgoGEMM;ConvDirect:1.5,0,miopenFwd
{_KEYS[2]}=ConvBinWinogradRxSf2x3:40;ConvAsm1x1U:1,16,1,64
"""
_TABLES = [
    'Timings\nm,dtype,tile,ms\n1024,fp16,64,0.5\n# note\n1024,fp16,"128,256",2 us\n8,bf16,64,OOM\n',
    "sep=;\nm;dtype;tile;ms\n;;;ms\n4.096;half;64;1,5\n4.096;half;32;1.200,5\nTotal;;;3\n",
    '{"m": 1, "dtype": "fp16", "c": {"tile": 2}, "ms": 0.5}\n{"m": 2, "tile": 4, "ms": null}\n',
]
_ENGINE_FILE = "E=8,N=512,device_name=NVIDIA_H200.json"
_ENGINE_ROWS = b"""{"triton_version": "3.4.0", "16": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64,
"BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3, "kpack": 2}}"""
_ERRATA = """[[erratum]]
arch = "gfx942"
kernel = "Fwd*"
reason = "hangs"
when = { batch = { min = 1, max = 31, multiple = 2 }, dtype = ["fp16"], layout = { not = "NHWC" } }

[[erratum]]
arch = "*"
kernel = "mm"
reason = "spills"
config = { block_m = 256, block_n = { min = 224 } }
when_fields = { k = { min = 4096 }, dtype = "fp16" }
"""


class Target(NamedTuple):
    """`parse` gets a file. The text in the code under `sources` is the fuzzer's dictionary."""

    parse: Callable[[Path], object]
    seeds: Callable[[], Iterable[bytes | str]]
    sources: tuple[str, ...]


def _each(*steps: Callable[[], object]) -> None:
    from heurcache import HeurcacheError

    for step in steps:
        with suppress(HeurcacheError):
            step()


def _logs(path: Path) -> None:
    from heurcache import read_problems
    from heurcache.formats.miopen.databases import read_database
    from heurcache.formats.timings import read_timings

    _each(lambda: read_problems(path), lambda: read_database(path), lambda: read_timings(path))


def _keys(path: Path) -> None:
    from heurcache import ConvProblem
    from heurcache.families.table import parse_mapping

    text = path.read_bytes().decode(errors="surrogateescape")  # As a command's argument is.
    _each(lambda: [one.key for one in ConvProblem.parse_all(text)], lambda: parse_mapping(text))


def _tables(path: Path) -> None:
    from heurcache.formats.tables.measurements import read_records
    from heurcache.formats.tables.table import read_mappings

    _each(
        lambda: read_mappings(path),
        lambda: read_records([path], ["m", "dtype"], ["tile"], "ms"),
        lambda: read_records([path], ["m"], ["tile"], where=["m>1", "tile!=2"]),
    )


def _tuners(path: Path) -> None:
    from heurcache.formats.base import ReadOptions
    from heurcache.formats.conversion import read_runs
    from heurcache.formats.reading import read_datasets
    from heurcache.formats.tuners.converted import write_runs

    table = path.with_name("converted.csv")
    path = Path(shutil.copy(path, path.with_name(_ENGINE_FILE)))  # The others' names do not count.
    _each(
        lambda: read_datasets([path], ReadOptions("mm")),
        lambda: write_runs(table, read_runs([str(path)], ReadOptions(), table)[0]),
    )


def _errata(path: Path) -> None:
    from heurcache import ModelCache

    cache = ModelCache([FIXTURES / "format-1"], errata=path)
    _each(
        lambda: cache.rank("gfx942", _KEYS[0]),
        lambda: cache.rank("sm90", {"m": 64, "n": 64, "k": 4096, "dtype": "fp16"}, "mm"),
    )


def _models(path: Path) -> None:
    from heurcache.model.model import load_model, metadata_of
    from heurcache.ranking.ranker import Ranker
    from heurcache.ranking.verification import verify

    model = load_model(path, _as_model(path.read_bytes()))
    problems = [_KEYS[0], *(check.get("problem") for check in metadata_of(model).checks[:1])]
    _each(lambda: verify(model), *(lambda p=p: Ranker(model).rank(p).explain() for p in problems))


def _as_model(data: bytes) -> bytes:
    """Zip members under their true checksums, without which no change would reach the graphs."""
    names, *contents = data.split(_BREAK)
    members = dict(zip(re.findall(r"[\w.]{1,99}", names.decode("latin-1")), contents, strict=False))
    if "metadata.json" not in members:
        return data
    sums = {k: hashlib.sha256(v).hexdigest() for k, v in members.items() if k != "metadata.json"}
    ending = b',"sha256":%s}' % json.dumps(sums).encode()
    members["metadata.json"] = members["metadata.json"][:-1] + ending
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _model_seeds() -> Iterable[bytes]:
    for path in sorted(FIXTURES.rglob("*.hcm")):
        yield path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            yield _BREAK.join([" ".join(names).encode(), *map(archive.read, names)])


def _tuner_seeds() -> list[bytes | str]:
    buffer, member = io.BytesIO(), tarfile.TarInfo(f"configs/{_ENGINE_FILE}")
    member.size = len(_ENGINE_ROWS)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(_ENGINE_ROWS))
    return [*_files("tuners/*"), _ENGINE_ROWS, buffer.getvalue()[:2048]]


def _files(*patterns: str) -> list[bytes | str]:
    return [path.read_bytes() for one in patterns for path in sorted(FIXTURES.glob(one))]


TARGETS = {
    "tables": Target(_tables, lambda: _TABLES + _files("table-1/recorded.*"), ("formats/tables",)),
    "models": Target(_models, _model_seeds, ("model",)),
    "logs": Target(_logs, lambda: [_LOG, *_files("timings-1.jsonl")], ("families/conv",)),
    "keys": Target(_keys, lambda: [*_KEYS, "m=1,n=fp16", '{"m": 1}'], ("families/conv",)),
    "tuners": Target(_tuners, _tuner_seeds, ("formats/tuners", "formats/serving")),
    "errata": Target(_errata, lambda: [_ERRATA], ("model/errata.py", "families")),
}


class TooSlow(BaseException):
    """No `except Exception` in a parser can hide it."""


def _too_slow(*_: object) -> NoReturn:
    raise TooSlow(f"over {MOST_CPU_S} s of CPU time")


def try_input(target: Target, data: bytes, path: Path, findings: Path) -> None:
    """Parse `data`. Of the inputs that fail in one way at one line, keep the shortest."""
    path.write_bytes(data)
    signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
    try:
        _each(lambda: target.parse(path))
    except (Exception, TooSlow) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [one for one in frames if Path(one.filename).is_relative_to(ROOT / "heurcache")]
        last = (ours or frames)[-1]
        saved = findings / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if not saved.exists() or len(data) < saved.stat().st_size:
            saved.write_bytes(data)
            saved.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _words(target: Target) -> list[bytes]:
    places = [ROOT / "heurcache" / source for source in target.sources]
    files = [file for one in places for file in ([one] if one.is_file() else one.rglob("*.py"))]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    return sorted(text.encode() for text in texts if 0 < len(text) <= 32)


def _fuzz_here(name: str, folder: Path, seconds: int) -> None:
    """libFuzzer ends the process when its time is up."""
    import atheris

    target, words = TARGETS[name], _words(TARGETS[name])
    corpus, findings = folder / "corpus", folder / "findings"
    for one in (corpus, findings):
        one.mkdir(parents=True, exist_ok=True)
    scratch = folder / "input"
    with atheris.instrument_imports(include=["heurcache"]):
        for number, seed in enumerate(target.seeds()):
            data = seed.encode() if isinstance(seed, str) else seed
            (corpus / f"seed-{number}").write_bytes(data)
        _each(lambda: target.parse(corpus / "seed-0"))

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        """Changing a whole value keeps the syntax sound, and so reaches the checks behind it."""
        choices = random.Random(seed)
        if choices.random() < 0.5 or not (tokens := list(_TOKEN.finditer(data))):
            return bytes(atheris.Mutate(data, most))
        token = choices.choice(tokens)
        word = choices.choice(words)
        new = choices.choice([choices.choice(_EXTREMES), word, b'"%s"' % word])
        return (data[: token.start()] + new + data[token.end() :])[:most]

    flags = {"max_total_time": seconds, "rss_limit_mb": MOST_MEMORY_MB, "max_len": 2**15}
    flags |= {"print_final_stats": 1, "report_slow_units": 3600}
    arguments = [f"-{flag}={value}" for flag, value in flags.items()]
    atheris.Setup(
        [sys.argv[0], *arguments, f"-artifact_prefix={findings}/", str(corpus)],
        lambda data: try_input(target, data, scratch, findings),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


def fuzz(name: str, folder: Path, seconds: int) -> bool:
    """Fuzz one target in a process of its own, say how it went, and return whether it is clean."""
    command = [sys.executable, __file__, str(folder), name, "--seconds", str(seconds), "--child"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        status = subprocess.run(command, stdout=log, stderr=log, check=False).returncode
        log.seek(0)
        text = log.read()
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    runs = re.findall(r"number_of_executed_units: (\d+)", text) or ["no"]
    edges = re.findall(r" cov: (\d+)", text) or ["no"]
    found = sorted(one for one in (folder / name).glob("findings/*") if one.suffix != ".txt")
    print(f"{name}: {runs[-1]} inputs, {cpu_s:.0f} CPU s, {edges[-1]} edges, {len(found)} findings")
    print(*(f"  {path}\n" for path in found), text[-2000:] if status else "", sep="", end="")
    sys.stdout.flush()
    return not status and not found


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
        _each(lambda: TARGETS[names[0]].parse(options.replay))
    elif options.child:
        _fuzz_here(names[0], options.folder / names[0], options.seconds)
    else:
        clean = [fuzz(name, options.folder, options.seconds) for name in names]
        sys.exit(not all(clean))


if __name__ == "__main__":
    main()
