"""What a model file says about its model. docs/reference/model-format.md describes each field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.families.conditions import Conditions, check_conditions

MAX_CANDIDATES = 100_000
_MOST_LOSS = 100

_NOTHING = FrozenDict()


class Side(NamedTuple):
    """How a problem, or a candidate, becomes a row of raw values named `params`."""

    recipe: str
    params: Sequence[str]
    options: Mapping[str, Any] = _NOTHING


class Known(NamedTuple):
    """A candidate that the model holds.

    It cannot serve a problem that breaks `requires`. `seen` says what it served in training: each
    of those facts narrows a ranking in turn, unless that would leave nothing.
    """

    name: Candidate
    requires: Conditions = _NOTHING
    seen: Conditions = _NOTHING


class Rules(NamedTuple):
    """A model that has these goes by what its family knows of kernels.

    `overruled` ones ran, in training, where the family says that they cannot. The last resort may
    lead on problems that meet one of `last_resort_wins`, which may test `flops` too.
    """

    overruled: Sequence[str] = ()
    last_resort_wins: Sequence[Conditions] = ()


class Doubt(NamedTuple):
    """What held-out picks lost, as log(picked time / best time), at each of `margins`.

    A pick's margin is its score less the log of the summed exponentials of its rivals' scores.
    The last `lent_regions` of the domain are another device's, and there picks lose `lent_loss`
    more.
    """

    margins: Sequence[float]
    losses: Sequence[float]
    lent_regions: int = 0
    lent_loss: float = 0.0


class Limits(NamedTuple):
    """The edge of a table's measurements.

    `ranges` are of the config params that ran. `roles` names those that are a tile's `m`, `n` and
    `k`, the `stages` and the `warps`; `bits` the problem's column that gives its elements' width.
    A tile is taken to need 1/`slack` of Triton's shared memory; with `None`, nothing is known.
    """

    ranges: Conditions
    roles: Mapping[str, str]
    bits: str | None = None
    slack: float | None = None


class Metadata(NamedTuple):
    """A problem is in the model's domain if it meets all conditions of any one of `domain`."""

    arch: str
    solver: str | None
    input: Side
    config: Side
    candidates: Sequence[Known] = ()
    domain: Sequence[Conditions] = (_NOTHING,)
    compute_units: int | None = None
    trained_compute_units: Sequence[int] = ()
    provenance: Mapping[str, Any] = _NOTHING
    held_out: Sequence[Mapping[str, Any]] = ()
    checks: Sequence[Mapping[str, Any]] = ()
    family: str | None = None  # Where it is not the one that the input's recipe reads.
    product: str | None = None  # The one NVIDIA GPU that it is made for.
    format: int = 1  # What follows needs 2.
    rules: Rules | None = None
    doubt: Doubt | None = None
    limits: Limits | None = None

    @property
    def device(self) -> Arch:
        """What it is made for, which its file is named after."""
        return Arch(self.arch, self.compute_units, self.product)

    def to_json(self) -> dict[str, Any]:
        stated = {"format": self.format, **self._asdict()}
        for field in ("family", "product", "rules", "doubt", "limits"):
            value = stated.pop(field)
            if value is not None:
                stated[field] = value if isinstance(value, str) else value._asdict()
        return stated | {
            "input": self.input._asdict(),
            "config": self.config._asdict(),
            "candidates": [known._asdict() for known in self.candidates],
        }


def metadata_from_json(document: object) -> Metadata:
    """Check every field's type, or raise `ModelCorrupt` naming the field."""
    top = _expect("the top level", document, dict)
    listed = _list(top, "candidates", dict)
    if len(listed) > MAX_CANDIDATES:
        raise ModelCorrupt(f"metadata: it lists more than {MAX_CANDIDATES} candidates")
    return Metadata(
        arch=_expect("arch", top.get("arch"), str),
        solver=_expect("solver", top.get("solver"), str, type(None)),
        input=_side("input", top.get("input")),
        config=_side("config", top.get("config")),
        candidates=tuple(map(_known, listed)),
        domain=tuple(_conditions("domain", one) for one in _list({"domain": [{}]} | top, "domain")),
        compute_units=_expect("compute_units", top.get("compute_units"), int, type(None)),
        trained_compute_units=_list(top, "trained_compute_units", int),
        provenance=FrozenDict(_expect("provenance", top.get("provenance", {}), dict)),
        held_out=_list(top, "held_out", dict),
        checks=_list(top, "checks", dict),
        family=_expect("family", top.get("family"), str, type(None)),
        product=_expect("product", top.get("product"), str, type(None)),
        format=_expect("format", top.get("format", 1), int),
        rules=_rules(_expect("rules", top["rules"], dict)) if "rules" in top else None,
        doubt=_doubt(_expect("doubt", top["doubt"], dict)) if "doubt" in top else None,
        limits=_limits(_expect("limits", top["limits"], dict), top) if "limits" in top else None,
    )


def _rules(stated: dict[str, Any]) -> Rules:
    regions = _list(stated, "last_resort_wins")
    return Rules(
        _list(stated, "overruled", str), [_conditions("last_resort_wins", one) for one in regions]
    )


def _limits(stated: dict[str, Any], top: dict[str, Any]) -> Limits:
    limits = Limits(
        _conditions("ranges", stated.get("ranges")),
        FrozenDict(_expect("roles", stated.get("roles"), dict)),
        _expect("bits", stated.get("bits"), str, type(None)),
        _expect("slack", stated.get("slack"), float, type(None)),
    )
    params = _side("config", top.get("config")).params
    is_sound = limits.slack is None or limits.slack >= 1
    if not (is_sound and all(param in params for param in limits.roles.values())):
        raise ModelCorrupt("metadata: limits need roles among the params, and a slack of 1 or more")
    return limits


def _doubt(stated: dict[str, Any]) -> Doubt:
    doubt = Doubt(
        _list(stated, "margins", float),
        _list(stated, "losses", float),
        _expect("lent_regions", stated.get("lent_regions", 0), int),
        _expect("lent_loss", stated.get("lent_loss", 0.0), float),
    )
    if not (
        0 < len(doubt.margins) == len(doubt.losses)
        and all(abs(one) < 1e30 for one in doubt.margins)
        and all(0 <= one <= _MOST_LOSS for one in (*doubt.losses, doubt.lent_loss))
    ):
        raise ModelCorrupt(f"metadata: doubt needs a loss of 0 to {_MOST_LOSS} for each margin")
    return doubt


def _side(field: str, value: object) -> Side:
    side = _expect(field, value, dict)
    return Side(
        _expect(f"{field}.recipe", side.get("recipe"), str),
        _list(side, "params", str),
        FrozenDict(_expect(f"{field}.options", side.get("options", {}), dict)),
    )


def _known(entry: dict[str, Any]) -> Known:
    name = _expect("a candidate's name", entry.get("name"), str, dict)
    if isinstance(name, dict):
        for value in name.values():
            _expect("a candidate's value", value, str, int, float, bool, type(None))
        name = FrozenDict(name)
    return Known(
        name,
        _conditions("requires", entry.get("requires", {})),
        _conditions("seen", entry.get("seen", {})),
    )


def _conditions(field: str, value: object) -> Conditions:
    try:
        return FrozenDict(check_conditions(value))
    except InvalidInput as error:
        raise ModelCorrupt(f"metadata: {field}: {error}") from error


def _list(parent: dict[str, Any], field: str, kind: type = dict) -> tuple[Any, ...]:
    items = _expect(field, parent.get(field, []), list)
    return tuple(_expect(f"an item of {field}", item, kind) for item in items)


def _expect(field: str, value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        expected = " or ".join("null" if kind is type(None) else kind.__name__ for kind in kinds)
        raise ModelCorrupt(f"metadata: {field} must be {expected}, not {brief(value)}")
    return value
