"""The convolutions in a PyTorch profiler's trace, read an event at a time."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from heurcache._runtime.files import StrPath, label, open_text
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally, is_channels_last

# An event takes some hundreds of characters, and all that precedes the first some thousands.
MAX_EVENT = 2**22

_BLOCK = 2**18
_START = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_BACKWARD = "aten::convolution_backward"
_READ = {"aten::convolution": 9, "aten::_convolution": 13, _BACKWARD: 11}  # By their arguments.
# Backends' own operators. Within one that is read, they are the same call.
_OTHERS = re.compile(r"(aten::(miopen|cudnn|mkldnn)_|mkldnn::|onednn::|quantized::)\w{0,20}conv\w*")
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
}
_RECORD = "Record it with torch.profiler.profile(record_shapes=True), in PyTorch 2.1 or later"


class _Event(NamedTuple):
    start: float
    end: float
    thread: str
    name: str
    call: Call | None
    gradients: list[bool] | None
    has_strides: bool


def is_trace(head: str) -> bool:
    """Say whether a file that starts with this text is a trace in Chrome's format."""
    marks = '"traceEvents"|"schemaVersion"|"ph"'
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', head) and re.search(marks, head))


def read_trace(path: StrPath) -> tuple[Mapping[ConvProblem, int], list[str]]:
    """Return the calls, and notes on them. Raises `InvalidInput`."""
    source, found = label(path), []
    with open_text(path) as stream:
        for number, event in enumerate(_events(stream, source), 1):
            name = event.get("name") if isinstance(event, dict) else None
            if isinstance(name, str) and (name in _READ or _OTHERS.fullmatch(name)):
                try:
                    found.append(_read_event(name, event))
                except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as e:
                    raise InvalidInput(
                        f"{source}: event {number:,}, {name}, lacks the shapes and arguments of "
                        f"its call. {_RECORD}."
                    ) from e
    tally, calls = Tally(), _innermost(found)
    for event in calls:
        if event.call is None:
            tally.remark(f"of {event.name} passed over")
            continue
        tally.add(event.call, event.gradients)
        if not event.has_strides:
            tally.remark("taken for channels-first, since the trace has no strides")
    counts, notes = tally.result(source)
    if not counts:
        advice = f"{source}: no convolution in this trace. {_RECORD}, with CPU activity."
        raise InvalidInput("\n".join([advice, *notes]))
    return counts, notes


def _events(stream: TextIO, source: str) -> Iterator[Any]:
    text = stream.read(MAX_EVENT)
    if not (start := _START.search(text)):
        raise InvalidInput(f"{source}: JSON, but with no traceEvents. {_RECORD}.")
    decode = json.JSONDecoder(strict=False).raw_decode  # Names may hold control characters.
    at, count = start.end(), 0
    while True:
        at = between.end() if (between := _BETWEEN.match(text, at)) else at
        if text.startswith("]", at):
            return
        try:
            event, at = decode(text, at)
        except (RecursionError, ValueError) as error:
            more = stream.read(_BLOCK)
            if not more or len(text) - at > MAX_EVENT:
                fault = "damaged" if more else "cut short or damaged"
                raise InvalidInput(
                    f"{source}: the trace is {fault} after {count:,} events. Export it again."
                ) from error
            text, at = text[at:] + more, 0
        else:
            count += 1
            yield event


def _read_event(name: str, event: Mapping[str, Any]) -> _Event:
    start = float(event.get("ts", 0))
    place = start, start + float(event.get("dur", 0)), f"{event.get('pid')} {event.get('tid')}"
    if not math.isfinite(place[1]):
        raise ValueError("it has no time")
    if name not in _READ:
        return _Event(*place, name, None, None, True)
    details, backward = event["args"], name == _BACKWARD
    # Before the input come a backward call's gradient, and all else on TorchScript's stack.
    first = backward + max(0, len(details["Input Dims"]) - _READ[name])
    shapes = [_integers(one) for one in details["Input Dims"][first : first + 2]]
    strides = [_integers(one) for one in details.get("Input Strides", [])[first : first + 2]]
    values = [json.loads(str(one).lower()) for one in details["Concrete Inputs"][first + 3 :][:7]]
    stride, padding, dilation, transposed, extra, groups = values[:6]
    dtype = str(details["Input type"][first])
    call = Call(
        shapes[0],
        shapes[1],
        _DTYPES.get(dtype, dtype[:40]),
        list(map(is_channels_last, shapes, strides)),
        _integers(stride),
        _integers(padding),
        _integers(dilation),
        bool(transposed),
        _integers(extra),
        int(groups),
    )
    if len(shapes[0]) < 3 or {*map(len, (*call[4:7], extra))} - {1, len(shapes[0]) - 2}:
        raise ValueError("its arguments have different numbers of axes")
    gradients = [bool(values[6][0]), bool(values[6][1])] if backward else None
    return _Event(*place, name, call, gradients, bool(strides))


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _innermost(events: list[_Event]) -> list[_Event]:
    """Return one event a call, in order. Of nested ones, the innermost has autocast's types."""
    calls: list[_Event] = []
    latest: dict[str, int] = {}
    for event in sorted(events, key=lambda one: (one.start, -one.end)):
        at = latest.get(event.thread)
        # By its middle, since times are rounded and one call may start as the last ends.
        if at is None or (event.start + event.end) / 2 >= calls[at].end:
            latest[event.thread] = len(calls)
            calls.append(event)
        elif event.call is not None:
            calls[at] = event._replace(end=calls[at].end)
    return calls
