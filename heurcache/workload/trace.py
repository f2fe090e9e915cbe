"""Finding the convolutions in a PyTorch profiler's trace, which is read one event at a time."""

import json
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TextIO

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief, counted
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally, is_channels_last

# This limits the characters in one event, and those before the first event. Real events take some
# hundreds, and real headers some thousands.
MAX_EVENT_LENGTH = 2**22
_BLOCK_LENGTH = 2**18

# A trace is either an array of events, or an object that holds such an array.
_START_OF_EVENTS = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_SEPARATOR = re.compile(r"[\s,]*")

_BACKWARD = "aten::convolution_backward"
# The operators whose events we read, with the number of arguments that each takes.
_ARGUMENT_COUNTS = {"aten::convolution": 9, "aten::_convolution": 13, _BACKWARD: 11}
# The backends' own operators. One that runs inside an operator that we read is the same call.
_BACKEND_OPERATOR = re.compile(
    r"(aten::(miopen|cudnn|mkldnn)_|mkldnn::|onednn::|quantized::)\w{0,20}conv\w*"
)
# The regions in which `torch.compile` traces, compiles and autotunes. A convolution within one ran
# on fake tensors, or as a benchmark. The recording of a CUDA graph is timed in the same way, but
# what it records is the step itself.
_COMPILER_REGION = re.compile(
    r"(?!CUDAGraph|cudagraph).* \(dynamo_timed\)|entire_\w+_compile|compiled_autograd"
)
_GRAPH_LAUNCHES = ("cudaGraphLaunch", "hipGraphLaunch")
# The profiler names data types as C++ does.
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
}
_MAX_DTYPE_LENGTH = 40
# What reading an event may raise if its fields are missing or are not as we expect.
_SIGNS_OF_BAD_EVENT = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError)
_HOW_TO_RECORD = (
    "Record it with torch.profiler.profile(record_shapes=True), in PyTorch 2.1 or later"
)


class _Event(NamedTuple):
    start: float
    end: float
    thread: str
    name: str
    # `None` for a backend's own operator, whose arguments we do not read.
    call: Call | None = None
    # For a backward call, whether it computes the gradients of the input and of the weights.
    gradients: list[bool] | None = None
    has_strides: bool = True
    # Says why the event cannot be read. That does not matter if it turns out to be the compiler's.
    fault: str = ""


class _Trace(NamedTuple):
    """The events that we use: convolutions, the compiler's regions, and launches of graphs."""

    convolutions: list[_Event]
    compiler_regions: list[_Event]
    graph_launches: list[_Event]


def is_trace(head: str) -> bool:
    """Say whether a file that starts with this text is a trace in Chrome's format."""
    starts_as_json = re.match(r'\s*(\[\s*)?\{\s*"', head)
    return bool(starts_as_json and re.search('"traceEvents"|"schemaVersion"|"ph"', head))


def read_trace(path: StrPath) -> tuple[Mapping[ConvProblem, int], list[str]]:
    """Return the number of calls of each problem, and notes on them. Raises `InvalidInput`."""
    source = label(path)
    with open_text(path) as stream:
        trace = _read_events(stream, source)
    events, while_compiling = _split_by_regions(trace.convolutions, trace.compiler_regions)
    if fault := next((event.fault for event in events if event.fault), None):
        raise InvalidInput(f"{source}: {fault}. {_HOW_TO_RECORD}.")
    tally = Tally()
    for _ in _one_event_per_call(while_compiling):
        tally.remark("passed over, since torch.compile made them while compiling")
    for event in _one_event_per_call(events):
        if event.call is None:
            tally.remark(f"of {event.name} passed over")
            continue
        tally.add(event.call, event.gradients)
        if not event.has_strides:
            tally.remark("taken for channels-first, since the trace has no strides")
    counts, notes = tally.result(source)
    if trace.graph_launches:
        launches = counted(len(trace.graph_launches), "replay")
        notes.append(
            f"{source}: it has {launches} of a CUDA or HIP graph, whose convolutions are not in "
            "the trace. Profile a step without graphs to count them."
        )
    if not counts:
        advice = f"{source}: no convolution in this trace. {_HOW_TO_RECORD}, with CPU activity."
        raise InvalidInput("\n".join([advice, *notes]))
    return counts, notes


def _read_events(stream: TextIO, source: str) -> _Trace:
    trace = _Trace([], [], [])
    for number, record in enumerate(_decode_events(stream, source), 1):
        name = record.get("name") if isinstance(record, dict) else None
        if not isinstance(name, str):
            continue
        if name in _ARGUMENT_COUNTS or _BACKEND_OPERATOR.fullmatch(name):
            events = trace.convolutions
        elif _COMPILER_REGION.fullmatch(name):
            events = trace.compiler_regions
        elif name.startswith(_GRAPH_LAUNCHES):
            events = trace.graph_launches
        else:
            continue
        try:
            event = _read_timing(name, record)
        except _SIGNS_OF_BAD_EVENT as error:
            raise InvalidInput(
                f"{source}: event {number:,}, {brief(name)}, has no valid time. Export it again."
            ) from error
        if name in _ARGUMENT_COUNTS:
            try:
                event = _with_call(event, record["args"])
            except _SIGNS_OF_BAD_EVENT:
                fault = f"event {number:,}, {name}, lacks the shapes and arguments of its call"
                event = event._replace(fault=fault)
        events.append(event)
    return trace


def _split_by_regions(
    events: list[_Event], regions: list[_Event]
) -> tuple[list[_Event], list[_Event]]:
    """Return the events that lie outside every region, and those within one.

    A region covers only its own thread, because other threads may do real work in the meantime.
    The compiler keeps a backward pass that it traces on its own thread.
    """
    by_thread = defaultdict(list)
    for region in sorted(regions, key=lambda region: region.start):
        by_thread[region.thread].append(region)
    starts = {key: [region.start for region in own] for key, own in by_thread.items()}
    # For each region, the latest end of any region that starts no later.
    ends = {
        key: list(accumulate((region.end for region in own), max)) for key, own in by_thread.items()
    }
    outside: list[_Event] = []
    inside: list[_Event] = []
    for event in events:
        middle = (event.start + event.end) / 2
        started = bisect_right(starts.get(event.thread, []), middle)
        is_inside = started > 0 and middle < ends[event.thread][started - 1]
        (inside if is_inside else outside).append(event)
    return outside, inside


def _decode_events(stream: TextIO, source: str) -> Iterator[Any]:
    """Yield each element of the trace's array of events, holding only a little of the file."""
    text = stream.read(MAX_EVENT_LENGTH)
    start = _START_OF_EVENTS.search(text)
    if start is None:
        raise InvalidInput(f"{source}: it is JSON, but has no traceEvents. {_HOW_TO_RECORD}.")
    decode = json.JSONDecoder(strict=False).raw_decode  # Names may hold control characters.
    position, count = start.end(), 0
    while True:
        if separator := _SEPARATOR.match(text, position):
            position = separator.end()
        if text.startswith("]", position):
            return
        try:
            record, position = decode(text, position)
        except (RecursionError, ValueError) as error:
            # Usually the event just goes on in the next block.
            block = stream.read(_BLOCK_LENGTH)
            if not block or len(text) - position > MAX_EVENT_LENGTH:
                fault = "damaged" if block else "cut short or damaged"
                raise InvalidInput(
                    f"{source}: the trace is {fault} after {count:,} events. Export it again."
                ) from error
            text, position = text[position:] + block, 0
        else:
            count += 1
            yield record


def _read_timing(name: str, record: Mapping[str, Any]) -> _Event:
    start = float(record.get("ts", 0))
    end = start + float(record.get("dur", 0))
    if not math.isfinite(end):
        raise ValueError("it has no time")
    return _Event(start, end, f"{record.get('pid')} {record.get('tid')}", name)


def _with_call(event: _Event, details: Mapping[str, Any]) -> _Event:
    """Return the event with the call that its recorded arguments describe."""
    name = event.name
    # Each of these lists has an entry for each argument. The arguments that we need are the input,
    # the weights, the bias, six for the geometry, and for a backward call the wanted gradients.
    all_shapes, all_strides = details["Input Dims"], details.get("Input Strides", [])
    # Under TorchScript, everything else that was on its stack is listed before the arguments.
    input_index = max(0, len(all_shapes) - _ARGUMENT_COUNTS[name])
    if name == _BACKWARD:
        input_index += 1  # The output's gradient comes first.
    operands = slice(input_index, input_index + 2)
    after_bias = slice(input_index + 3, input_index + 10)

    input_shape, weight_shape = map(_integers, all_shapes[operands])
    strides = [_integers(values) for values in all_strides[operands]]
    # The values are written as in Python, which lower case turns into JSON.
    values = [json.loads(str(text).lower()) for text in details["Concrete Inputs"][after_bias]]
    stride, padding, dilation, transposed, output_padding, groups, *later = values
    dtype = str(details["Input type"][input_index])
    call = Call(
        input_shape=input_shape,
        weight_shape=weight_shape,
        dtype=_DTYPES.get(dtype, dtype[:_MAX_DTYPE_LENGTH]),
        channels_last=list(map(is_channels_last, (input_shape, weight_shape), strides)),
        stride=_integers(stride),
        padding=_integers(padding),
        dilation=_integers(dilation),
        transposed=bool(transposed),
        output_padding=_integers(output_padding),
        groups=int(groups),
    )
    spatial_dim = len(input_shape) - 2
    per_axis = (call.stride, call.padding, call.dilation, call.output_padding)
    if spatial_dim < 1 or any(len(numbers) not in (1, spatial_dim) for numbers in per_axis):
        raise ValueError("its arguments have different numbers of axes")
    gradients = None
    if name == _BACKWARD:
        output_mask = later[0]
        gradients = [bool(output_mask[0]), bool(output_mask[1])]
    return event._replace(call=call, gradients=gradients, has_strides=bool(strides))


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _one_event_per_call(events: list[_Event]) -> list[_Event]:
    """Return one event for each call, in order of time.

    One call appears as several nested events. We keep the innermost one that we can read, because
    it has the data types that autocast chose.
    """
    calls: list[_Event] = []
    latest_by_thread: dict[str, int] = {}  # An index into `calls`.
    for event in sorted(events, key=lambda event: (event.start, -event.end)):
        latest = latest_by_thread.get(event.thread)
        # Nesting is judged by the event's middle, because times are rounded, and one call may
        # start just as the previous one ends.
        middle = (event.start + event.end) / 2
        if latest is None or middle >= calls[latest].end:
            latest_by_thread[event.thread] = len(calls)
            calls.append(event)
        elif event.call is not None:
            calls[latest] = event._replace(end=calls[latest].end)
    return calls
