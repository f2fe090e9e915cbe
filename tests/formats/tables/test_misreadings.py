"""Tables that could silently be misread. Each must give the right values, or a warning."""

import pytest

from heurcache import InvalidInput
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_for
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.table import read_mappings
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata, RecipeSpec
from heurcache.model.model import load_model, network_of
from heurcache.ranking.verification import save
from tests import toy

HEADER, BODY = "m,tile,us\n", "8,64,500\n8,128,250\n16,64,750\n"
EXPECTED = {(8, 64): 0.5, (8, 128): 0.25, (16, 64): 0.75}


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "t.csv").write_text(text)
        return tmp_path / "t.csv"

    return save


@pytest.fixture
def read(saved):
    def run(text, time="us"):
        records = read_records([saved(text)], ["m"], ["tile"], time)
        return {
            (record.problem["m"], config["tile"]): pytest.approx(time_ms)
            for record in records
            for config, time_ms in zip(record.candidates, record.times_ms, strict=True)
        }

    return run


RATES = (
    "img/sec|GB_s|GiB/s|tok_s|tokens_per_second|samplesPerSec|it/s|iters/ms|req/min|fps|QPS|TOPS"
    "|TFLOP/s|gbs|Hz|speed|Images Per Second|bytes_us|mem_bw|MFU|perf (img/s)|hit rate"
)


@pytest.mark.parametrize("name", RATES.split("|"))
def test_a_column_of_rates_is_refused_as_times(read, name):
    with pytest.raises(InvalidInput, match="sounds like a rate"):
        read(f"m,tile,{name}\n{BODY}", name)


@pytest.mark.parametrize(
    ("name", "factor"),
    {"s/it": 1e3, "ms_per_step": 1, "us per sample": 1e-3, "time/ms": 1, "step_s": 1e3}.items(),
)
def test_a_time_per_step_or_sample_is_not_taken_for_a_rate(read, caplog, name, factor):
    assert read(f"m,tile,{name}\n{BODY}", name)[8, 64] == 500 * factor
    assert not caplog.records


def test_the_warning_about_a_guessed_unit_names_the_option_to_give(read, caplog):
    read("m,tile,t\n" + BODY, "t")
    assert "`--time-unit ms` if that is right" in caplog.text
    assert "`--time-unit us`" in caplog.text


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("#4096,64,1\n#4096,128,2\n", "line 5: skipped a row that is commented out"),
        (" //4096,64,1\n#4096,128,2,was slow\n", "line 6: skipped a row that is commented out"),
        ("M,TILE,US\nM , Tile,us,\n", ""),
        ("Total,,1500\n", "line 5: skipped the row 'Total'"),
        (",TOTAL:,1500\nMean,85,500\n", "line 6: skipped the row 'Mean'"),
    ],
)
def test_comments_totals_and_repeated_headers_are_skipped(read, caplog, rows, warning):
    assert read(HEADER + BODY + rows) == EXPECTED
    assert warning in caplog.text if warning else not caplog.text
    assert read(HEADER + rows + BODY) == EXPECTED


def test_data_that_only_looks_like_a_comment_or_a_total_is_kept(saved):
    rows = read_mappings(saved("id,m,us\n#1,8,1\n#2,8,2\n"))
    assert [row["id"] for row in rows] == ["#1", "#2"]
    rows = read_mappings(saved("op,m,us\nmax,8,1\nsum,8,\n#N/A,8,2\ntotal,,3\n"))
    assert [row["op"] for row in rows] == ["max", "sum", "#N/A"]


def test_text_among_numbers_is_pointed_out(read, caplog):
    assert read(HEADER + BODY + "8,auto,100\n16,auto,100\n")[8, "auto"] == 0.1
    assert "line 5: tile is 'auto', so all of that column is read as text" in caplog.text


def test_a_second_header_with_another_unit_is_refused(read):
    with pytest.raises(InvalidInput, match="line 5: another header"):
        read(HEADER + BODY + "m,tile,ms\n32,64,1\n")


@pytest.mark.parametrize("units", [",,us", "rows,-,[\N{MICRO SIGN}s]", "(),elements,(usec)"])
def test_a_row_of_units_gives_the_unit(read, caplog, units):
    table = f"m,tile,time\n{units}\n{BODY}"
    assert read(table, "time") == read(table * 2, "time") == EXPECTED
    assert not caplog.records
    with pytest.raises(InvalidInput, match="line 7: the units change"):
        read(table + "m,tile,time\n,,ms\n32,64,1\n", "time")
    with pytest.raises(InvalidInput, match="in GB/s, sounds like a rate"):
        read(f"m,tile,perf\n,,GB/s\n{BODY}", "perf")


@pytest.mark.parametrize(
    "title",
    [
        "Tiles, H100",
        "Tiles,H100",
        "Tiles, H100, fp16",
        "Sweep, 2026, 3, 14",
        "Tiles, H100\nby Ada, on Friday",
        "Tiles,H100\n",
    ],
)
@pytest.mark.parametrize("table", ["a,b\n1,2\n3,4\n", "a;b\n1;2,5\n3;4,5\n", "a\n1\n3\n"])
def test_a_title_with_a_comma_is_not_taken_for_the_header(saved, title, table):
    assert [row["a"] for row in read_mappings(saved(f"{title}\n{table}"))] == [1, 3]


def test_a_first_row_of_text_is_not_taken_for_the_header(saved):
    rows = read_mappings(saved("kernel name,tile\nfoo,auto\nbar,128\n"))
    assert rows == [{"kernel name": "foo", "tile": "auto"}, {"kernel name": "bar", "tile": 128}]


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("4.096;128;1.200\n", "line 2: m is '4.096', which may mean decimals or thousands"),
        ("4096\t128\t1.200\n", "line 2: us is '1.200', which may mean decimals or thousands"),
        ("4096;128;1,200\n", "line 2: us is '1,200', which may mean decimals or thousands"),
        ("8;1;0.5\n8;2;0,5\n8;3;1.200\n", "line 4: us is '1.200', which may mean"),
        ("4096,128,1.200\n", ""),
        ("4096;128;1.200\n4096;64;0.5\n", ""),
        ("4.096;128;1,25\n", ""),
    ],
)
def test_an_ambiguous_number_gets_a_warning(read, caplog, rows, warning):
    read(HEADER.replace(",", next(mark for mark in ";\t," if mark in rows)) + rows)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    "tiles", [["128,256", "64,128"], ["128,256", "128,200"], ["64,64", "8,32"]]
)
@pytest.mark.parametrize(
    ("separator", "time"), [(",", "1.250"), (",", "0.5"), (",", "2"), (";", "0,5"), ("\t", "0.5")]
)
def test_a_tile_with_a_comma_is_not_read_as_one_number(read, saved, tiles, separator, time):
    rows = [("m", "tile", "ms"), *(("8", f'"{tile}"', time) for tile in tiles)]
    text = "".join(separator.join(row) + "\n" for row in rows)
    assert read(text, "ms") == {(8, tile): float(time.replace(",", ".")) for tile in tiles}
    assert [row["tile"] for row in read_mappings(saved(text))] == tiles


def test_a_cluster_shape_is_not_read_as_a_fraction(saved, caplog):
    assert read_mappings(saved('m,cluster\n8,"2,1"\n')) == [{"m": 8, "cluster": "2,1"}]
    assert "taken for a tile's sizes" in caplog.text


@pytest.mark.parametrize(
    "sizes", [[4096, 128256], [8192, 16384, 32768], [1280, 14336]], ids=lambda sizes: str(sizes[0])
)
def test_grouped_thousands_are_not_read_as_a_tile(read, sizes):
    text = HEADER + "".join(f'"{size:,}",64,0.5\n' for size in sizes)
    assert [m for m, _ in read(text)] == sizes


@pytest.mark.parametrize("cell", ["#####", "#REF!"])
def test_a_time_that_a_spreadsheet_lost_is_no_failure(read, cell):
    with pytest.raises(InvalidInput, match=r"line 3: us is .* neither a time nor a failure"):
        read(HEADER + BODY.replace("250", cell))


def test_the_rows_of_unlike_gpus_are_not_merged(read, saved):
    text = "m,tile,us,GPU\n8,64,500,{}\n8,64,1500,{}\n"
    for names in (("cuda:0", "cuda:1"), ("H100", "NVIDIA H100 80GB HBM3")):
        assert read(text.format(*names)) == {(8, 64): 1}
    with pytest.raises(InvalidInput, match=r"unlike devices.*--where 'gpu="):
        read(text.format("H100", "A100"))
    assert (
        len(read_records([saved(text.format("H100", "A100"))], ["m", "GPU"], ["tile"], "us")) == 2
    )


def test_a_model_is_scored_on_rows_that_are_filtered_as_its_own_were(saved, tmp_path, caplog):
    side = RecipeSpec("fields-1", ["m"]), RecipeSpec("fields-1", ["tile"])
    provenance = {"time": "us", "where": ["err<5%"]}
    metadata = Metadata("sm90", "mm", *side, [], provenance=provenance)
    model = load_model(save(assemble(metadata, toy.linear([[1]]), toy.linear([[1]])), tmp_path))

    def tiles(text, where=()):
        (dataset,) = read_for(network_of(model), [saved(text)], ReadOptions(where=where))
        return [config["tile"] for config in dataset.records[0].candidates]

    checked = "m,tile,us,err\n8,64,500,0\n8,128,250,0.9\n"
    assert tiles(checked) == [64] and "applied here too" in caplog.text
    assert tiles(checked, ["m>0"]) == [64, 128]
    assert tiles(HEADER + BODY) == [64, 128] and "all rows are used" in caplog.text
