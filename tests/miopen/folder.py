"""A user folder with one measurement in each database, and ways to look into it."""

from heurcache import ConvProblem
from heurcache.families.conv.keys import format_perf_key
from heurcache.formats.miopen.databases import read_database

BASE = "gfx942130.HIP.3_5_2_9d056e8e328"
FIND, PERF = f"{BASE}.ufdb.txt", f"{BASE}.udb.txt"
CK, CK_WRW = "ConvHipImplicitGemmGroupFwdXdlops", "ConvHipImplicitGemmGroupWrwXdlops"
GTC, GTC_WRW = (f"ConvAsmImplicitGemmGTCDynamic{part}XdlopsNHWC" for part in ("Fwd", "Wrw"))
GEMM, NAIVE = "GemmFwdRest", "ConvDirectNaiveConvFwd"
WINOGRADS = {f"ConvBinWinogradRxSf{tile}": 5 for tile in ("3x2", "2x3g1", "2x3")}
# Every solver that runs `layer()` in fp32 on an MI300X, in the order of the model's ranking.
TIMES = {
    "GemmFwd1x1_0_1": 0.1,
    CK: 0.25,
    GEMM: 0.25,
    NAIVE: 0.2,
    GTC: 1,
    CK_WRW: 1,
    GTC_WRW: 2,
    "ConvDirectNaiveConvWrw": 3,
    "GemmWrwUniversal": 4,
    **WINOGRADS,
}


def layer(batch=2, **options):
    return ConvProblem((batch, 64, 8, 8), (64, 64, 3, 3), padding=1, **options)


A, B, WEIGHTS = layer(), layer(4), layer(direction="backward_weights")
MEASURED = f"{layer(9).key}=GemmFwdRest:0.5,0,miopenConvolutionFwdAlgoGEMM;{CK}:0.7,0,x"
TUNED = f"{format_perf_key(layer(9))}={CK}:Tuned<1>"


class Result:
    """An export, with the problems that got a guess and the reason of each other problem."""

    def __init__(self, export):
        self.written = [entry.problem for entry in export.advice if entry.guess]
        self.left = {entry.problem: entry.reason for entry in export.advice if not entry.guess}
        self.new, self.withdrawn, self.notes = export.new, export.withdrawn, export.notes


def measure(path, problem, times_ms, workspace_bytes=0, algorithm="x"):
    """Append a record, as a Find does."""
    items = ";".join(f"{name}:{ms},{workspace_bytes},{algorithm}" for name, ms in times_ms.items())
    with open(path, "a") as stream:
        stream.write(f"{problem.key}={items}\n")


def state(folder):
    """Return the files' contents, but for lock files and half-written ones."""
    paths = [path for path in folder.iterdir() if path.is_file() and path.name[0] != "."]
    return {path.name: path.read_bytes() for path in paths}


def records(path):
    lines = (line.partition("=") for line in path.read_text().splitlines())
    return {
        key: [item.replace(":", ",").split(",") for item in v.split(";")] for key, _, v in lines
    }


def solvers_in(path, problem):
    return [item[0] for item in records(path)[problem.key]]


def learnt(folder):
    """All that `train` and `eval` would take for measurements."""
    paths = sorted(folder.glob("*db.txt"))
    datasets = [dataset for path in paths for dataset in read_database(path)]
    return [record for dataset in datasets for record in dataset.records]
