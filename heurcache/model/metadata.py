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
_MAX_LOSS = 100
_MAX_MARGIN = 1e30

_EMPTY = FrozenDict()
_NULL = type(None)


class RecipeSpec(NamedTuple):
    """How a problem, or a candidate, becomes a row of numbers.

    `recipe` names the code that makes the row, `params` names the row's values, and `options` are
    the recipe's own settings.
    """

    recipe: str
    params: Sequence[str]
    options: Mapping[str, Any] = _EMPTY


class KnownCandidate(NamedTuple):
    """A candidate that the model was trained on, and whose encoding it stores.

    The candidate cannot serve a problem that breaks `requires`. `seen` describes the problems that
    it served in training. A ranking is narrowed by each fact of `seen` in turn, except by a fact
    that would leave no candidate at all.
    """

    name: Candidate
    requires: Conditions = _EMPTY
    seen: Conditions = _EMPTY


class Rules(NamedTuple):
    """The exceptions to a family's rules about kernels. A model without this ignores those rules.

    `overruled` names the kernels that ran, in training, on problems that the rules say they cannot
    run. The kernel of last resort may be ranked first on problems that meet any one of
    `last_resort_wins`, whose conditions may also test `flops`. `absent` names the kernels that the
    library which the model is for does not have.
    """

    overruled: Sequence[str] = ()
    last_resort_wins: Sequence[Conditions] = ()
    absent: Sequence[str] = ()


class LossCurve(NamedTuple):
    """How much time a pick is expected to lose, as a function of its lead over the others.

    A pick's margin is its score minus the log-sum-exp of the other candidates' scores. `losses`
    holds what held-out picks lost at each of `margins`, as log(picked time / best time).

    The last `lent_regions` regions of the model's domain were measured on another device. Picks in
    those regions lose a further `lent_loss`.
    """

    margins: Sequence[float]
    losses: Sequence[float]
    lent_regions: int = 0
    lent_loss: float = 0.0


class Limits(NamedTuple):
    """Where the measurements of a table's model end."""

    # The range of each config param among the configurations that ran.
    ranges: Conditions
    # The params that hold a tile's "m", "n" and "k", its "stages" and its "warps".
    roles: Mapping[str, str]
    # The column of a problem that gives the width of its elements.
    bits: str | None = None
    # A tile is taken to need the shared memory that Triton's rule gives, divided by this. None
    # means that nothing is known about shared memory.
    slack: float | None = None


class Metadata(NamedTuple):
    """The content of `metadata.json`, apart from the checksums."""

    arch: str
    solver: str | None
    input: RecipeSpec
    config: RecipeSpec
    candidates: Sequence[KnownCandidate] = ()
    # A problem is in the model's domain if it meets all the conditions of any one of these.
    domain: Sequence[Conditions] = (_EMPTY,)
    compute_units: int | None = None
    trained_compute_units: Sequence[int] = ()
    provenance: Mapping[str, Any] = _EMPTY
    held_out: Sequence[Mapping[str, Any]] = ()
    checks: Sequence[Mapping[str, Any]] = ()
    # The family of the problems, if it is not the family that the input's recipe reads.
    family: str | None = None
    # The NVIDIA GPU, if the model is made for only one.
    product: str | None = None
    # The version of the file format. The fields after this one need version 2.
    format: int = 1
    rules: Rules | None = None
    doubt: LossCurve | None = None
    limits: Limits | None = None

    @property
    def device(self) -> Arch:
        """The device that the model is made for, after which its file is named."""
        return Arch(self.arch, self.compute_units, self.product)

    def to_json(self) -> dict[str, Any]:
        """Return the document to store. The order of its keys is part of the file's bytes."""
        document = {"format": self.format, **self._asdict()}
        # These optional fields are left out if they are None, and otherwise move to the end.
        for field in ("family", "product", "rules", "doubt", "limits"):
            value = document.pop(field)
            if value is not None:
                document[field] = value if isinstance(value, str) else value._asdict()
        document["input"] = self.input._asdict()
        document["config"] = self.config._asdict()
        document["candidates"] = [known._asdict() for known in self.candidates]
        return document


def metadata_from_json(document: object) -> Metadata:
    """Check the type of every field, and raise `ModelCorrupt` naming the first that is wrong."""
    top = _expect("the top level", document, dict)
    candidates = _list_of(dict, top, "candidates")
    if len(candidates) > MAX_CANDIDATES:
        raise ModelCorrupt(f"metadata: it lists more than {MAX_CANDIDATES} candidates")
    return Metadata(
        arch=_expect("arch", top.get("arch"), str),
        solver=_expect("solver", top.get("solver"), str, _NULL),
        input=_parse_side("input", top.get("input")),
        config=_parse_side("config", top.get("config")),
        candidates=tuple(map(_parse_candidate, candidates)),
        domain=_parse_regions(top, "domain") if "domain" in top else (_EMPTY,),
        compute_units=_expect("compute_units", top.get("compute_units"), int, _NULL),
        trained_compute_units=_list_of(int, top, "trained_compute_units"),
        provenance=FrozenDict(_expect("provenance", top.get("provenance", {}), dict)),
        held_out=_list_of(dict, top, "held_out"),
        checks=_list_of(dict, top, "checks"),
        family=_expect("family", top.get("family"), str, _NULL),
        product=_expect("product", top.get("product"), str, _NULL),
        format=_expect("format", top.get("format", 1), int),
        rules=_parse_rules(top["rules"]) if "rules" in top else None,
        doubt=_parse_loss_curve(top["doubt"]) if "doubt" in top else None,
        limits=_parse_limits(top["limits"], top["config"]) if "limits" in top else None,
    )


def _parse_rules(value: object) -> Rules:
    fields = _expect("rules", value, dict)
    return Rules(
        _list_of(str, fields, "overruled"),
        _parse_regions(fields, "last_resort_wins"),
        _list_of(str, fields, "absent"),
    )


def _parse_limits(value: object, config: object) -> Limits:
    fields = _expect("limits", value, dict)
    limits = Limits(
        _parse_conditions("ranges", fields.get("ranges")),
        FrozenDict(_expect("roles", fields.get("roles"), dict)),
        _expect("bits", fields.get("bits"), str, _NULL),
        _expect("slack", fields.get("slack"), float, _NULL),
    )
    params = _parse_side("config", config).params
    roles_are_params = all(param in params for param in limits.roles.values())
    slack_is_valid = limits.slack is None or limits.slack >= 1
    if not (roles_are_params and slack_is_valid):
        raise ModelCorrupt("metadata: limits need roles among the params, and a slack of 1 or more")
    return limits


def _parse_loss_curve(value: object) -> LossCurve:
    fields = _expect("doubt", value, dict)
    curve = LossCurve(
        _list_of(float, fields, "margins"),
        _list_of(float, fields, "losses"),
        _expect("lent_regions", fields.get("lent_regions", 0), int),
        _expect("lent_loss", fields.get("lent_loss", 0.0), float),
    )
    if not (
        0 < len(curve.margins) == len(curve.losses)
        and all(abs(margin) < _MAX_MARGIN for margin in curve.margins)
        and all(0 <= loss <= _MAX_LOSS for loss in (*curve.losses, curve.lent_loss))
    ):
        raise ModelCorrupt(f"metadata: doubt needs a loss of 0 to {_MAX_LOSS} for each margin")
    return curve


def _parse_side(field: str, value: object) -> RecipeSpec:
    side = _expect(field, value, dict)
    return RecipeSpec(
        _expect(f"{field}.recipe", side.get("recipe"), str),
        _list_of(str, side, "params"),
        FrozenDict(_expect(f"{field}.options", side.get("options", {}), dict)),
    )


def _parse_candidate(entry: dict[str, Any]) -> KnownCandidate:
    name = _expect("a candidate's name", entry.get("name"), str, dict)
    if isinstance(name, dict):
        for value in name.values():
            _expect("a candidate's value", value, str, int, float, bool, _NULL)
        name = FrozenDict(name)
    return KnownCandidate(
        name,
        _parse_conditions("requires", entry.get("requires", {})),
        _parse_conditions("seen", entry.get("seen", {})),
    )


def _parse_regions(parent: dict[str, Any], field: str) -> tuple[Conditions, ...]:
    return tuple(_parse_conditions(field, region) for region in _list_of(dict, parent, field))


def _parse_conditions(field: str, value: object) -> Conditions:
    try:
        return FrozenDict(check_conditions(value))
    except InvalidInput as error:
        raise ModelCorrupt(f"metadata: {field}: {error}") from error


def _list_of(item_type: type, parent: dict[str, Any], field: str) -> tuple[Any, ...]:
    """Return the items of a field that holds a list. A missing field counts as an empty list."""
    items = _expect(field, parent.get(field, []), list)
    return tuple(_expect(f"an item of {field}", item, item_type) for item in items)


def _expect(field: str, value: Any, *types: type) -> Any:
    """Return a value that has exactly one of these types. A bool does not pass as an int."""
    if type(value) not in types:
        expected = " or ".join("null" if kind is _NULL else kind.__name__ for kind in types)
        raise ModelCorrupt(f"metadata: {field} must be {expected}, not {brief(value)}")
    return value
