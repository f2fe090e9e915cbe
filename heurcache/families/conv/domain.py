"""The domain of a model of convolutions: the problems that are like those it learnt from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from heurcache.families.conditions import Conditions
from heurcache.families.conv.convolution import SIZE_FIELDS, conv_rows, form_of
from heurcache.families.conv.problem import ConvProblem

# A size is far outside the training data once it is this many times beyond either end of it.
MARGIN, CLOSE_MARGIN = 4, 2
_LEAST_RECORDS = 5

_PER_AXIS = ("in", "fil", "pad", "stride", "dilation")


def conv_domain(problems: Iterable[ConvProblem]) -> list[Conditions]:
    """Return `Metadata.domain`: each combination of form seen, within its dimension's sizes.

    Sizes are pooled over forms, since a form with a dozen records says little about its range.
    Channels mean the same in 2D and 3D, so theirs are pooled over dimensions too.
    """
    by_dim: dict[int, list[ConvProblem]] = defaultdict(list)
    for problem in problems:
        by_dim[problem.spatial_dim].append(problem)
    everything = [problem for members in by_dim.values() for problem in members]
    channels = _size_ranges(everything, ["in_channels", "out_channels"]) if everything else {}
    regions: list[Conditions] = []
    for spatial_dim, members in sorted(by_dim.items()):
        spatial = [f"{name}_{axis}" for name in _PER_AXIS for axis in "dhw"[-spatial_dim:]]
        sizes = _size_ranges(members, ["batch", "in_channels", "out_channels", "groups", *spatial])
        sizes |= channels
        regions += [{"spatial_dim": spatial_dim, **form, **sizes} for form in _forms(members)]
    return regions


def close_domain(problems: Sequence[ConvProblem]) -> list[Conditions]:
    """Like `conv_domain`, but close enough to one database for its held-out scores to apply.

    Each layout has its own sizes, with groups and without, and a form needs several records.
    """
    cells: dict[tuple[int, object, bool], list[ConvProblem]] = defaultdict(list)
    counts = Counter((form_of(one).kind, one.groups > 1) for one in problems)
    for problem in problems:
        if counts[form_of(problem).kind, problem.groups > 1] >= _LEAST_RECORDS:
            cells[problem.spatial_dim, problem.layout, problem.groups > 1].append(problem)
    regions: list[Conditions] = []
    for (spatial_dim, _, grouped), members in cells.items():
        spatial = [f"{name}_{axis}" for name in _PER_AXIS for axis in "dhw"[-spatial_dim:]]
        fields = ["batch", "in_per_group", "out_per_group", *["groups"] * grouped, *spatial]
        sizes = _size_ranges(members, fields, CLOSE_MARGIN)
        regions += [{**form, "grouped": grouped, **sizes} for form in _forms(members)]
    return regions


def _forms(problems: Sequence[ConvProblem]) -> list[dict[str, Any]]:
    """Describe the forms seen, with types joined where they were seen in the same directions."""
    directions: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for form in {form_of(problem) for problem in problems}:
        facts = form.facts()
        directions[facts["layout"], facts["variant"], facts["dtype"]].add(facts["direction"])
    dtypes: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (layout, variant, dtype), seen in sorted(directions.items()):
        dtypes[layout, variant, *sorted(seen)].append(dtype)
    return [
        {"direction": seen, "dtype": names, "layout": layout, "variant": variant}
        for (layout, variant, *seen), names in dtypes.items()
    ]


def _size_ranges(
    problems: Sequence[ConvProblem], fields: list[str], margin: int = MARGIN
) -> dict[str, Any]:
    rows = conv_rows(problems)
    ranges = {}
    for name in fields:
        column = rows[:, SIZE_FIELDS.index(name)]
        least = 0 if name.startswith("pad") else 1
        ranges[name] = {
            "min": max(least, int(column.min()) // margin),
            "max": max(1, int(column.max())) * margin,
        }
    return ranges
