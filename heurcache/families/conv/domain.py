"""The domain of a convolution model: the problems that resemble its training data.

A domain is a list of regions, and a region is a set of conditions on a problem's facts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from heurcache.families.conditions import Conditions
from heurcache.families.conv.convolution import SIZE_FIELDS, conv_rows, form_of
from heurcache.families.conv.problem import ConvProblem

# A size is outside a domain once it is this many times beyond either end of the training data.
_MARGIN = 4
_CLOSE_MARGIN = 2
# A form is in the close domain only if the training data has this many problems of it.
_MIN_CLOSE_RECORDS = 5

# The sizes that a problem has for each spatial axis, as in `pad_h`.
_PER_AXIS_PREFIXES = ("in", "fil", "pad", "stride", "dilation")


def conv_domain(problems: Iterable[ConvProblem]) -> list[Conditions]:
    """Return `Metadata.domain`: the forms in the training data, each with ranges of sizes.

    The ranges are pooled over all forms with the same number of spatial dimensions, because a form
    with a dozen records says little about its range. Channels mean the same in 2D and 3D, so their
    ranges are pooled over both.
    """
    by_dim: dict[int, list[ConvProblem]] = defaultdict(list)
    for problem in problems:
        by_dim[problem.spatial_dim].append(problem)
    everything = [problem for members in by_dim.values() for problem in members]
    channels = _size_ranges(everything, ["in_channels", "out_channels"]) if everything else {}
    regions: list[Conditions] = []
    for spatial_dim, members in sorted(by_dim.items()):
        fields = ["batch", "in_channels", "out_channels", "groups", *_spatial_fields(spatial_dim)]
        sizes = _size_ranges(members, fields)
        sizes |= channels
        regions += [
            {"spatial_dim": spatial_dim, **form, **sizes} for form in _form_conditions(members)
        ]
    return regions


def close_domain(problems: Sequence[ConvProblem]) -> list[Conditions]:
    """Return a narrower domain, within which the held-out scores on one database apply.

    Each layout has its own ranges of sizes, separately for grouped and ungrouped problems, and a
    form needs several records to be included.
    """
    records_by_form = Counter((form_of(problem).kind, problem.groups > 1) for problem in problems)
    partitions: dict[tuple[int, object, bool], list[ConvProblem]] = defaultdict(list)
    for problem in problems:
        is_grouped = problem.groups > 1
        if records_by_form[form_of(problem).kind, is_grouped] >= _MIN_CLOSE_RECORDS:
            partitions[problem.spatial_dim, problem.layout, is_grouped].append(problem)
    regions: list[Conditions] = []
    for (spatial_dim, _, is_grouped), members in partitions.items():
        fields = ["batch", "in_per_group", "out_per_group"]
        if is_grouped:
            fields.append("groups")
        sizes = _size_ranges(members, fields + _spatial_fields(spatial_dim), _CLOSE_MARGIN)
        regions += [{**form, "grouped": is_grouped, **sizes} for form in _form_conditions(members)]
    return regions


def _spatial_fields(spatial_dim: int) -> list[str]:
    axes = "dhw"[-spatial_dim:]
    return [f"{prefix}_{axis}" for prefix in _PER_AXIS_PREFIXES for axis in axes]


def _form_conditions(problems: Sequence[ConvProblem]) -> list[dict[str, Any]]:
    """Return conditions that describe the problems' forms.

    Data types that were seen in the same directions share one set of conditions.
    """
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
    problems: Sequence[ConvProblem], fields: list[str], margin: int = _MARGIN
) -> dict[str, Any]:
    """Return the range of each field over the problems, widened by the margin."""
    rows = conv_rows(problems)
    ranges = {}
    for name in fields:
        column = rows[:, SIZE_FIELDS.index(name)]
        minimum = 0 if name.startswith("pad") else 1
        ranges[name] = {
            "min": max(minimum, int(column.min()) // margin),
            "max": max(1, int(column.max())) * margin,
        }
    return ranges
