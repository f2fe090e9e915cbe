"""Reading tables in the many forms that people and programs save them in."""

import bz2
import gzip
import json
import lzma
import math

import pytest

from heurcache import InvalidInput
from heurcache.formats.tables import rows, table
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.table import read_mappings

CLEAN = """\
m,dtype,tile,fast,time_ms
1024,fp16,64,true,0.5
1024,fp16,128,false,1.25
2048,bf16,64,true,1500.125
2048,bf16,128,false,-1
"""
EXPECTED = {
    (1024, "fp16", 64, True): 0.5,
    (1024, "fp16", 128, False): 1.25,
    (2048, "bf16", 64, True): 1500.125,
    (2048, "bf16", 128, False): math.inf,
}
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
OBJECTS = [
    dict(zip(HEADER.strip().split(","), (*key, None if time == math.inf else time), strict=True))
    for key, time in EXPECTED.items()
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.fixture
def read(tmp_path):
    """Save each content as a table, and read them all as `{(*problem, *config): time_ms}`."""

    def run(*contents, problem="m,dtype", config="tile,fast", time="time_ms", **options):
        paths = [tmp_path / f"t{number}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        times_ms = {}
        for record in read_records(paths, problem.split(","), config.split(","), time, **options):
            for index, candidate in enumerate(record.candidates):
                key = (*record.problem.values(), *candidate.values())
                times_ms[key] = None if record.times_ms is None else record.times_ms[index]
        return times_ms

    return run


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas under tabs": GERMAN.replace(";", "\t"),
    "decimal commas in quotes": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "german thousands": GERMAN.replace("1024", "1.024").replace("1500", "1.500"),
    "english thousands": CLEAN.replace("1024", '"1,024"').replace("1500.125", '"1,500.125"'),
    "french thousands": GERMAN.replace("1024", "1\u202f024").replace("1500", "1\xa0500"),
    "excel's separator line": "sep=;\n" + GERMAN,
    "title": "Timings of m, on an H100\n\n" + CLEAN,
    "padded title": "Timings;;;;\nby Friday;2026;;;\n;;;;\n" + GERMAN,
    "latin-1 title": "Größen\n".encode("latin-1") + CLEAN.encode(),
    "comments": "# m,n\n" + HEADER + "# warm, up\n" + BODY,
    "commented header": "# " + CLEAN,
    "blank rows": HEADER + "\n,,,,\n" + BODY + " \n,,,,\n",
    "footer": CLEAN + "\nExported on Friday\n",
    "spaces": CLEAN.replace(",", " , "),
    "upper case": HEADER.upper().replace("_", " ") + BODY.replace("true", "TRUE"),
    "index column": "," + HEADER + "".join(f"{i},{line}" for i, line in enumerate(LINES)),
    "trailing separators": HEADER + BODY.replace("\n", ",,\n"),
    "empty last cell left off": CLEAN.replace(",-1", ""),
    "floats": CLEAN.replace("64", "64.0").replace("1024", "1.024E+03"),
    "joined with cat": "\ufeff" + HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
    "reversed": HEADER + "".join(reversed(LINES)),
    "cut short": CLEAN + "4096,fp",
    "units in cells": CLEAN.replace("0.5", "500 us").replace("1.25", "1.25ms"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(GERMAN.encode()),
    "xz": lzma.compress(JSON_LINES.encode()),
    "json lines": JSON_LINES,
    "json lines, pasted": f"```json\n// run 2\n{JSON_LINES}```\n",
    "json lines of text": JSON_LINES.replace(": 64", ': "64"').replace("null", "Infinity"),
    "json lines cut short": JSON_LINES + '{"m": 40',
    "json lines nested": JSON_LINES.replace('"tile"', '"c": {"tile"').replace(
        ', "time', '}, "time'
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, how):
    assert repr(read(SAVED[how])) == repr(EXPECTED)


@pytest.mark.parametrize(
    "how", ["clean", "title", "padded title", "german thousands", "comments", "json lines"]
)
def test_mappings_have_typed_values(tmp_path, how):
    (tmp_path / "t").write_text(SAVED[how])
    assert repr(read_mappings(tmp_path / "t")[:3]) == repr(OBJECTS[:3])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": null}\n{"a": "x", "b": 2.0}\n', [{"a": None, "b": None}, {"a": "x", "b": 2}]),
        ("tile\n64\n128\n", [{"tile": 64}, {"tile": 128}]),
        ("a,b\nx,y\nz,\n", [{"a": "x", "b": "y"}, {"a": "z", "b": None}]),
        (
            "regs;act\nNone;none\n128;relu\n",
            [{"regs": None, "act": "none"}, {"regs": 128, "act": "relu"}],
        ),
        ('pair,t\n"2,1",0.5\n', [{"pair": "2,1", "t": 0.5}]),
        ("m;t;v\n1.024;0,5;1.5\n", [{"m": 1024, "t": 0.5, "v": 1.5}]),
        ('a,b\n"x;y\nz",1\n', [{"a": "x;y\nz", "b": 1}]),
    ],
)
def test_small_tables_are_read_as_mappings(tmp_path, text, expected):
    (tmp_path / "t").write_text(text)
    assert read_mappings(tmp_path / "t") == expected


@pytest.mark.parametrize(
    "cell", ["-1", "0", "inf", "-inf", "nan", "", "failed", "OOM", "#DIV/0!", "CUDA error 700"]
)
def test_a_failed_run_is_infinitely_slow(read, cell):
    assert read(CLEAN.replace("-1", cell)) == EXPECTED


@pytest.mark.parametrize(
    ("times", "combined"),
    [([1, 2, 90], 2), ([1, 2], 1.5), ([3, -1], 3), ([3, -1, -1], math.inf), ([-1, 4, 2], 3)],
)
def test_repeats_give_their_median(read, times, combined):
    repeats = "".join(f"7,fp16,64,true,{time}\n" for time in times)
    assert read(CLEAN + repeats)[7, "fp16", 64, True] == combined


def test_files_of_different_forms_are_joined_by_meaning(read):
    other = JSON_LINES.replace("fp16", "torch.float16").replace("0.5", "1.5")
    assert read(GERMAN, other) == EXPECTED | {(1024, "fp16", 64, True): 1.0}


@pytest.mark.parametrize(
    ("name", "unit", "factor"),
    [
        ("us", None, 1e-3),
        ("Time (\N{MICRO SIGN}s)", None, 1e-3),
        ("latencyNs", None, 1e-6),
        ("seconds", None, 1e3),
        ("time_ms_median", None, 1),
        ("us", "s", 1e3),
        ("times", "usec", 1e-3),
    ],
)
def test_times_become_milliseconds(read, caplog, name, unit, factor):
    found = read(CLEAN.replace("time_ms", name), time=name, time_unit=unit)
    assert found[1024, "fp16", 64, True] == pytest.approx(0.5 * factor)
    assert not caplog.records


def test_a_time_without_a_unit_is_taken_for_milliseconds_with_a_warning(read, caplog):
    assert read(CLEAN.replace("time_ms", "time"), time="time") == EXPECTED
    assert "--time-unit" in caplog.text


def test_without_times_the_rows_are_winners(read):
    assert read(CLEAN + LINES[0], time=None) == dict.fromkeys(EXPECTED)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (["err<5%"], [1, 2]),
        (["err < 5"], [1, 2]),
        (["err>=97.8"], [3]),
        (["err=0"], [1]),
        (["err!=0%"], [2, 3, 4]),
        (["ratio<5%"], [1, 2]),
        (["dtype==torch.float16"], [1, 4]),
        (["DTYPE=bf16,fp32"], [2, 3]),
        (["dtype!='fp16'", "m>2.5"], [3]),
        (["dtype~BF"], [2]),
        (["dtype!~fp"], [2]),
    ],
)
def test_where_keeps_the_rows_that_pass(read, where, kept):
    text = "m;dtype;err;ratio\n1;fp16;0,0%;0\n2;bf16;3,1 %;0,031\n3;fp32;97,8%;0,978\n4;fp16;;\n"
    found = read(text, problem="m", config="dtype", time=None, where=where)
    assert [m for m, _ in found] == kept


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            CLEAN,
            {"problem": "m,k"},
            "no column 'k'. Its columns are: m, dtype, tile, fast, time_ms",
        ),
        ("Title\n" + GERMAN, {"time": "us"}, "no column 'us'. Its columns are: m, dtype, tile"),
        (JSON_LINES, {"config": "warps"}, "no column 'warps'. Its columns are: m, dtype"),
        (CLEAN, {"where": ["err<1"]}, "no column 'err'"),
        (CLEAN, {"where": ["m"]}, "such as 'err<5%'"),
        (CLEAN, {"where": ["m<1 and m>2"]}, "its own --where"),
        (CLEAN, {"where": ["dtype<1"]}, "line 2: dtype is 'fp16', not a number"),
        (CLEAN, {"where": ["m<1"]}, "no row passes --where m<1"),
        (CLEAN, {"config": "m"}, "'m' is named twice"),
        (CLEAN, {"config": ""}, "--config must name"),
        (CLEAN, {"time_unit": "days"}, "not s, ms, us or ns"),
        (CLEAN, {"time": "fast", "config": "tile"}, "no positive number"),
        (CLEAN.replace("time_ms", "tflops"), {"time": "tflops"}, "sounds like a rate"),
        ("", {}, "empty"),
        (HEADER, {}, "no rows"),
        ("1,2,3\n4,5,6\n", {}, "names the columns"),
        (b"PK\x03\x04\x14\0\0\0", {}, "not a text file"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "cannot read it"),
        (json.dumps(OBJECTS), {}, "JSON array"),
        (JSON_LINES + "{]\n", {}, "line 5: not one whole JSON object"),
        ('{"m":' * 10**5 + "\n", {}, "line 1: .*nested too deeply"),
        ('{"table_format": 2,' + JSON_LINES[1:], {}, "Upgrade heurcache"),
        (CLEAN.replace("fast", "tile"), {"config": "tile"}, "2 columns are named 'tile'"),
        (CLEAN.replace("0.5", "0,5"), {}, "line 2: 6 cells under 5 names"),
        (HEADER + "1,fp16\n" + BODY, {}, "line 2: only 2 of 5 cells"),
        (CLEAN.replace("bf16", '"bf16', 1), {}, "line 4: a quotation mark is never closed"),
        (CLEAN + "dtype,m,tile,fast,time_ms\n", {}, "line 6: the columns change their order"),
        (CLEAN.replace("1.25", "1..25"), {}, "line 3: time_ms is '1..25'"),
        (CLEAN.replace("1.25", "about 1.25"), {}, "line 3: time_ms is 'about 1.25'"),
        (CLEAN.replace("2048", "2O48", 1), {}, "line 4: m is '2O48', but the rest"),
        (CLEAN.replace("2048", "", 1), {}, "line 4: m is '', but a problem needs it"),
        (CLEAN.replace("2048", "1e30"), {}, "line 4: m is '1e30', beyond the limit"),
        (CLEAN.replace("bf16", "größe").encode("latin-1"), {}, "line 4: .*not UTF-8"),
        (HEADER + '8,fp16,64,true,"1,250"\n', {}, "line 2: .*decimals or thousands"),
        (HEADER + "9" * rows.MAX_LINE_CHARS, {}, "line 2: longer than"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_error_names_the_fault(read, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        read(content, **options)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    with pytest.raises(InvalidInput, match="more than 3 rows"):
        read(CLEAN)


def test_the_real_mixture_of_experts_table(data):
    path = data / "tables" / "profile_fmoe.csv.bz2"
    columns = ["stage", "token", "inter_dim"], ["block_m", "ksplit", "kernelName"], "us"
    whole = read_records([path], *columns)
    assert (len(whole), sum(len(record.times_ms) for record in whole)) == (64, 8784)
    accurate = read_records([path], *columns, where=["err<5%"])
    assert sum(len(record.times_ms) for record in accurate) == 8784 - 416 // 2
