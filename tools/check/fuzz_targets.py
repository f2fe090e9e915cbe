"""The parsers that `fuzz.py` tests, and the valid inputs from which it starts.

Each function imports what it needs from heurcache itself. atheris instruments a module as it is
imported, so no part of heurcache may be imported before the fuzzer starts.
"""

import hashlib
import io
import json
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"

# An input for the target `models` may list a model's members with this between them.
_MEMBER_SEPARATOR = b"\n-member-\n"
_METADATA = "metadata.json"

_FIND_KEY = "4-9-9-3x3-2-7-7-8-0x0-1x1-1x1-0-NCHW-FP16-F"
_FIND_KEY_3D = "192-10-290-290-3x3x3-256-8-288-288-1-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-F"
_PERF_KEY = "2x64x56x56x1x3x3x1x64x8x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF"
_DRIVER_LINE = (
    "MIOpenDriver convfp16 -n 8 -c 4 -H 9 -W 9 -k 2 -y 3 -x 3 -g 2 --in_layout NHWC -m conv -F 1"
)
_KEYS = [_FIND_KEY, _FIND_KEY_3D, _PERF_KEY, _DRIVER_LINE, "m=1,n=fp16", '{"m": 1}']
_LOG = f"""MIOpen(HIP): Command [LogCmdConvolution] ./bin/{_DRIVER_LINE}
convbfp16 -n 8 -c 4 -H 9 \\
  -W 9 -k 2 --spatial_dim 3 --in_d 4 -m trans -F 0
./bin/MIOpenDriver bnormfp16 -n 8 -c 2
{_FIND_KEY}=GemmFwd1x1:0.5,128,miopenConvolutionFwdAlgoGEMM;ConvDirect:1.5,0,miopenFwd
{_PERF_KEY}=ConvBinWinogradRxSf2x3:40;ConvAsm1x1U:1,16,1,64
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
    """Some parsers to fuzz.

    `parse` is given a file that holds the input, and `seeds` returns the inputs to start from.
    `sources` are paths in the package, whose string constants become the fuzzer's dictionary.
    """

    parse: Callable[[Path], object]
    seeds: Callable[[], Iterable[bytes | str]]
    sources: tuple[str, ...]


def allowing_our_errors() -> suppress:
    """Return a context that ignores a `HeurcacheError`, which is the right answer to bad input."""
    from heurcache import HeurcacheError

    return suppress(HeurcacheError)


def _parse_logs(path: Path) -> None:
    from heurcache import read_problems
    from heurcache.formats.miopen.databases import read_database
    from heurcache.formats.timings import read_timings

    for read in (read_problems, read_database, read_timings):
        with allowing_our_errors():
            read(path)


def _parse_keys(path: Path) -> None:
    from heurcache import ConvProblem
    from heurcache.families.table import parse_mapping

    # This is how Python decodes a command's arguments.
    text = path.read_bytes().decode(errors="surrogateescape")
    with allowing_our_errors():
        for problem in ConvProblem.parse_all(text):
            _ = problem.key
    with allowing_our_errors():
        parse_mapping(text)


def _parse_tables(path: Path) -> None:
    from heurcache.formats.tables.measurements import read_records
    from heurcache.formats.tables.table import read_mappings

    with allowing_our_errors():
        read_mappings(path)
    with allowing_our_errors():
        read_records([path], ["m", "dtype"], ["tile"], "ms")
    with allowing_our_errors():
        read_records([path], ["m"], ["tile"], where=["m>1", "tile!=2"])


def _parse_tuners(path: Path) -> None:
    from heurcache.formats.base import ReadOptions
    from heurcache.formats.conversion import read_runs
    from heurcache.formats.reading import read_datasets
    from heurcache.formats.tuners.converted import write_runs

    table = path.with_name("converted.csv")
    # A serving engine's file is known by its name. The other formats' readers ignore the name.
    path = Path(shutil.copy(path, path.with_name(_ENGINE_FILE)))
    with allowing_our_errors():
        read_datasets([path], ReadOptions("mm"))
    with allowing_our_errors():
        write_runs(table, read_runs([str(path)], ReadOptions(), table)[0])


def _parse_errata(path: Path) -> None:
    from heurcache import ModelCache

    cache = ModelCache([FIXTURES / "format-1"], errata=path)
    with allowing_our_errors():
        cache.rank("gfx942", _FIND_KEY)
    with allowing_our_errors():
        cache.rank("sm90", {"m": 64, "n": 64, "k": 4096, "dtype": "fp16"}, "mm")


def _parse_models(path: Path) -> None:
    from heurcache.model.model import load_model, network_of
    from heurcache.ranking.ranker import Ranker
    from heurcache.ranking.verification import verify

    model = load_model(path, _as_model_file(path.read_bytes()))
    own_problems = [check.get("problem") for check in network_of(model).metadata.checks[:1]]
    with allowing_our_errors():
        verify(model)
    for problem in (_FIND_KEY, *own_problems):
        with allowing_our_errors():
            Ranker(model).rank(problem).explain()


def _as_model_file(data: bytes) -> bytes:
    """If the input lists a model's members, zip them. Otherwise return it as it is.

    The members get their true checksums. Without those, the loader would refuse every changed
    member, and the fuzzer would never reach the code that reads the graphs.
    """
    header, *contents = data.split(_MEMBER_SEPARATOR)
    names = re.findall(r"[\w.]{1,99}", header.decode("latin-1"))
    members = dict(zip(names, contents, strict=False))
    if _METADATA not in members:
        return data
    checksums = {
        name: hashlib.sha256(content).hexdigest()
        for name, content in members.items()
        if name != _METADATA
    }
    # We replace the JSON's closing brace. If it has a key twice, the later value counts.
    members[_METADATA] = members[_METADATA][:-1] + b',"sha256":%s}' % json.dumps(checksums).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _model_seeds() -> Iterable[bytes]:
    """Yield each model among the fixtures, both as a zip file and as a list of its members."""
    for path in sorted(FIXTURES.rglob("*.hcm")):
        yield path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            yield _MEMBER_SEPARATOR.join([" ".join(names).encode(), *map(archive.read, names)])


def _tuner_seeds() -> list[bytes | str]:
    buffer, member = io.BytesIO(), tarfile.TarInfo(f"configs/{_ENGINE_FILE}")
    member.size = len(_ENGINE_ROWS)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(_ENGINE_ROWS))
    small_archive = buffer.getvalue()[:2048]  # The rest is only padding.
    return [*_fixtures("tuners/*"), _ENGINE_ROWS, small_archive]


def _fixtures(pattern: str) -> list[bytes | str]:
    return [path.read_bytes() for path in sorted(FIXTURES.glob(pattern))]


TARGETS = {
    "tables": Target(
        _parse_tables, lambda: [*_TABLES, *_fixtures("table-1/recorded.*")], ("formats/tables",)
    ),
    "models": Target(_parse_models, _model_seeds, ("model",)),
    "logs": Target(_parse_logs, lambda: [_LOG, *_fixtures("timings-1.jsonl")], ("families/conv",)),
    "keys": Target(_parse_keys, lambda: _KEYS, ("families/conv",)),
    "tuners": Target(_parse_tuners, _tuner_seeds, ("formats/tuners", "formats/serving")),
    "errata": Target(_parse_errata, lambda: [_ERRATA], ("model/errata.py", "families")),
}
