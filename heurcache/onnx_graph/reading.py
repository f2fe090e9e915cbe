"""What can be told of a serialised ONNX graph without running it, and first whether it is safe."""

from collections.abc import Sequence

from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.cost import check_cost
from heurcache.onnx_graph.parser import parse_graph
from heurcache.onnx_graph.shapes import ROWS, ROWS_AT_ONCE, Value


def vet(model: bytes, widths: Sequence[int]) -> list[str]:
    """Return the graph's output names, or raise `ModelCorrupt` if it is not safe to run.

    `widths` are the widths of the matrices that the graph will be given.
    """
    graph = parse_graph(model)
    if len(graph.input_widths) != len(widths):
        raise ModelCorrupt(f"it has {len(graph.input_widths)} inputs, not {len(widths)}")
    inputs = {}
    for (name, stated_width), width in zip(graph.input_widths.items(), widths, strict=True):
        if stated_width not in (None, width):
            raise ModelCorrupt(f"it takes a width of {stated_width}, but is given {width}")
        inputs[name] = Value((ROWS, width))
    check_cost(graph.constants | inputs, graph.nodes, graph.outputs)
    return [str(name, "utf-8", "replace") for name in graph.outputs]


def max_rows_in_a_run(model: bytes, widths: Sequence[int]) -> int:
    """Return how many rows a vetted graph can take in one run, within the limits on its cost.

    A cost that is within the limits grows at most with the fourth power of the rows. A graph that
    uses a sixteenth of the limits or less can therefore take twice the usual number.
    """
    graph = parse_graph(model)
    named_widths = zip(graph.input_widths, widths, strict=True)
    inputs = {name: Value((ROWS, width)) for name, width in named_widths}
    share_of_limits = check_cost(graph.constants | inputs, graph.nodes, graph.outputs)
    return 2 * ROWS_AT_ONCE if share_of_limits <= 1 / 16 else ROWS_AT_ONCE


def stated_widths(model: bytes) -> list[int | None]:
    """Return the width of each input, or None where it states none. Raises `ModelCorrupt`."""
    return list(parse_graph(model).input_widths.values())


def adds_its_inputs(model: bytes) -> bool:
    """Say whether a vetted graph reads its two inputs only to add them together.

    The addition broadcasts, so a single row of one input may then stand for many equal rows.
    """
    graph = parse_graph(model)
    inputs = set(graph.input_widths)
    readers = [node for node in graph.nodes if inputs.intersection(node.inputs)]
    if len(readers) != 1 or inputs.intersection(graph.outputs):
        return False
    return readers[0].operator == b"Add" and sorted(readers[0].inputs) == sorted(inputs)
