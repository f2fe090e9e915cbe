"""A bound on the memory and time of a graph, from the shapes of its values. Nothing is run.

The limits are for one run of `ROWS_AT_ONCE` rows.
"""

from collections.abc import Iterable, Mapping

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.shape_rules import RULES, WORK_PER_ELEMENT, Step, node_error
from heurcache.onnx_graph.shapes import MAX_RANK, ROWS_AT_ONCE, Node, Value, element_count

# The number of elements in all that a graph computes, counted as if nothing were ever freed.
MAX_VALUES = 2**26
# The number of multiply-adds.
MAX_WORK = 2**32
# The width of an output's rows. It is limited because the encodings of all candidates are kept.
MAX_WIDTH = 2**14


def check_cost(given: Mapping[bytes, Value], nodes: Iterable[Node], outputs: list[bytes]) -> float:
    """Raise `ModelCorrupt` if the graph could exceed a limit, or if its cost has no bound.

    `given` holds the graph's inputs and constants by name. The result is the share of the limits
    that the graph uses: that of its values or that of its work, whichever is larger.
    """
    values = dict(given)
    elements = work = 0
    for node in nodes:
        try:
            step = Step(node, [values[name] if name else None for name in node.inputs])
        except KeyError as error:
            raise node_error(node, f"needs {_quoted(error.args[0])}, which is not given") from None
        try:
            results = RULES[node.operator](step)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise node_error(node, "has operands or attributes that do not fit") from None
        for name, result in zip(node.outputs, results, strict=False):
            if name in values or len(result.shape) > MAX_RANK:
                raise node_error(node, f"repeats a name, or gives more than {MAX_RANK} dimensions")
            if name:
                values[name] = result
            count = element_count(result.shape)
            elements += count
            work += WORK_PER_ELEMENT * count
        elements += step.extra_elements
        work += step.extra_work
        if elements > MAX_VALUES:
            raise _too_costly(node, f"{elements:,} values")
        if work > MAX_WORK:
            raise _too_costly(node, f"{work:,} multiply-adds")
    for name in outputs:
        if name in values and element_count(values[name].shape[1:]) > MAX_WIDTH:
            raise ModelCorrupt(f"its output {_quoted(name)} is more than {MAX_WIDTH:,} wide")
    return max(elements / MAX_VALUES, work / MAX_WORK)


def _too_costly(node: Node, amount: str) -> ModelCorrupt:
    return ModelCorrupt(
        f"it is too costly: by its {node.operator.decode()} node it computes {amount} for "
        f"{ROWS_AT_ONCE} rows. The limits are {MAX_VALUES:,} values and {MAX_WORK:,} "
        "multiply-adds."
    )


def _quoted(name: bytes) -> str:
    return brief(str(name, "utf-8", "replace"))
