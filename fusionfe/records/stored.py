"""The stored format: each definition as the names and positional arguments of its calls, in JSON.

It is data, and reading it runs nothing but the DSL's methods. Values are numbered as the calls give them, so
a file does not depend on what a composite op is made of.
"""

import copyreg
import functools
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusionfe.records.dtypes import DataType
from fusionfe.records.program import Const, Program, Ref
from fusionfe.records.recorder import Recorder
from fusionfe.records.replay import Scratch, call_again
from fusionfe.torch_private import is_op_overload, plain_tensors

FORMAT = "fusionfe definitions 1"
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)  # among the arguments of `ops.aten`
_RECORDED: "weakref.WeakValueDictionary[str, Program]" = weakref.WeakValueDictionary()


def dumps(programs: Mapping[int, Program]) -> str:
    definitions = [(number, _calls_of(program)) for number, program in programs.items()]
    return json.dumps({"format": FORMAT, "definitions": definitions})


def loads(text: str | bytes) -> dict[int, list[Any]]:
    """For each id, the calls that `record_calls` takes."""
    saved = json.loads(text)
    if saved["format"] != FORMAT:
        raise ValueError(f"expected the format {FORMAT!r}, got {saved['format']!r}")
    return {int(number): calls for number, calls in saved["definitions"]}


def _calls_of(program: Program) -> list[Any]:
    numbers = {value: i for i, value in enumerate(value for call in program.calls for value in call.results)}

    def encode(arg: Any) -> Any:
        if arg is None or isinstance(arg, (int, float, str)):
            return arg
        if isinstance(arg, tuple):
            return [encode(item) for item in arg]
        if isinstance(arg, Ref):
            return {"value": numbers[arg]}
        if isinstance(arg, Const):
            parts = [arg.value.real, arg.value.imag] if isinstance(arg.value, complex) else [arg.value]
            return {"constant": parts, "dtype": arg.type.data_type.name}
        if isinstance(arg, Program):
            return {"program": _calls_of(arg)}
        if isinstance(arg, DataType):
            return {"dtype": arg.name}
        if isinstance(arg, complex):
            return {"complex": [arg.real, arg.imag]}
        if isinstance(arg, torch.device):
            return {"device": str(arg)}
        if isinstance(arg, _TORCH_CONSTANTS):
            return {"torch": str(arg).removeprefix("torch.")}
        if is_op_overload(arg):
            return {"op": str(arg)}
        raise NotImplementedError(f"fusionfe cannot store a definition that calls ops.aten with {arg!r}")

    return [(call.op, encode(call.args)) for call in program.calls]


def record_calls(fd: Any, calls: Sequence[Any]) -> None:
    """Makes the stored calls on an open definition."""
    values: list[Any] = []

    def decode(arg: Any) -> Any:
        match arg:
            case list():
                return [decode(item) for item in arg]
            case {"value": index}:
                return values[index]
            case {"constant": [*parts], "dtype": name}:
                return fd.define_scalar(complex(*parts) if len(parts) > 1 else parts[0], DataType[name])
            case {"program": inner}:
                record_calls(scratch := Scratch(), inner)
                return scratch._recorder.program()
            case {"dtype": name}:
                return DataType[name]
            case {"complex": [real, imag]}:
                return complex(real, imag)
            case {"device": name}:
                return torch.device(name)
            case {"torch": name} if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
                return vars(torch)[name]
            case {"op": name}:
                namespace, packet, overload = name.split(".")
                return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
            case dict():
                raise ValueError(f"unknown argument {arg}")
        return arg

    for op, args in calls:
        values += call_again(fd, op, decode(args))


@functools.lru_cache(maxsize=4096)
def text_of(program: Program) -> str:
    """One program as a string, by which torch knows it. It is empty if the program cannot be stored."""
    try:
        text = dumps({0: program})
    except NotImplementedError:
        return ""
    _RECORDED[text] = program
    return text


@functools.lru_cache(maxsize=4096)
def program_of(text: str) -> Program:
    """If this process has recorded it, it is that one, whose errors name the user's lines."""
    return _RECORDED.get(text) or Program(_recorder_of(text).records)


# Pickles name this function.
def _recorder_of(text: str, handles: Any = None, finished: bool = True) -> Recorder:
    (calls,), scratch = loads(text).values(), Scratch()
    with plain_tensors():
        record_calls(scratch, calls)
    recorder = scratch._recorder
    recorder.handles, recorder.finished = handles or recorder.handles, finished
    return recorder


copyreg.pickle(Recorder, lambda x: (_recorder_of, (dumps({0: Program(x.records)}), x.handles, x.finished)))
