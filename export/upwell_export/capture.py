"""Records a PyTorch model as a graph, so that no branch of it is frozen unnoticed."""

import ast
import linecache
import sys
import warnings
from pathlib import Path
from traceback import FrameSummary, extract_tb
from typing import Any

import torch
from torch.export import _patches
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from upwell_export.errors import ExportError, explained
from upwell_export.source import Source

Place = tuple[str, int]
UNWARNED_READS = {"equal", "allclose", "is_nonzero"}  # The tracer freezes these without a word.
VALUE_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "__iter__"),
    *("item", "tolist", "numpy", *UNWARNED_READS),
}
# Their branches on sizes choose between equal ways to compute one thing.
TRUSTED_LIBRARIES = {"timm", "torch", "torchvision", "transformers"}
RELAYING_MODULES = {"torch.overrides", "torch._tensor", "warnings", "_py_warnings"}


class _ValueReads(torch.overrides.TorchFunctionMode):
    """Records where Python reads what a tensor holds. Outside a trace, sizes are plain integers."""

    def __init__(self) -> None:
        super().__init__()
        self.places: set[Place] = set()
        self.unwarned: set[Place] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in VALUE_READS:
            self.places.add(place := _calling_line())
            if name in UNWARNED_READS and not _is_trusted(place[0]):
                self.unwarned.add(place)
        return function(*args, **(kwargs or {}))


def _calling_line() -> Place:
    """The model's line that led to a hook. `0 in x` and `np.asarray(x)` get there through Tensor's code."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in RELAYING_MODULES:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def export_program(source: Source) -> torch.export.ExportedProgram:
    """Raises where the model branches on its data, or its own code on a dynamic size."""
    # torch.export takes a size of 0 or 1 for a constant. The checks then try those sizes.
    cases = (source.example, *source.probes)
    example = next((each for each in cases if min(source.axis_sizes(each).values(), default=2) > 1), cases[0])
    shapes = tuple(dict.fromkeys(tensor.dynamic_axes, torch.export.Dim.DYNAMIC) for tensor in source.inputs)
    # Without these, a recurrent layer is unrolled to the example's length.
    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
        torch.no_grad(),
    ):
        try:
            program = torch.export.export(source.module, source.arguments(example), dynamic_shapes=(shapes,))
        except GuardOnDataDependentSymNode as error:
            stack = [(frame.filename, frame.lineno or 0) for frame in extract_tb(error.__traceback__)]
            place = [each for each in stack if not Path(each[0]).is_relative_to(torch.__path__[0])][-1]
            raise ExportError(
                f"torch.export cannot follow what depends on data at {_quote([place])}."
            ) from error
    # A branch on a size becomes a guard on the inputs, and ONNX drops those.
    fakes = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    frames = (
        [guard.sloc.framework_loc for guard in fakes.shape_env.guards] if fakes and fakes.shape_env else []
    )
    places = {(frame.filename, frame.lineno or 0) for frame in frames if isinstance(frame, FrameSummary)}
    if frozen := sorted(each for each in places if not _is_trusted(each[0]) and not _only_validates(each)):
        raise ExportError(f"torch.export would fix what Python makes of a size at {_quote(frozen)}.")
    return program


def capture(source: Source, method: str) -> tuple[torch.jit.ScriptModule, str]:
    """The model as TorchScript, and the method that made it."""
    if method == "script" or isinstance(source.scriptable, torch.jit.ScriptModule):
        return _script(source), "script"
    traced, on_values, on_sizes = _trace(source)
    if method == "auto" and (on_values or on_sizes):
        try:
            return _script(source), "script"
        except ExportError as error:
            if on_values:
                raise ExportError(f"{_frozen(on_values)} {error}") from error
    if on_values:
        raise ExportError(f"{_frozen(on_values)} Use --method script.")
    if on_sizes:
        source.notes.append(f"The trace fixed what Python made of a size at {_quote(on_sizes)}.")
    return traced, "trace"


def _script(source: Source) -> torch.jit.ScriptModule:
    if source.scriptable is None:
        raise ExportError(
            "Only your own module can be scripted, if it takes its inputs in order and nests no outputs."
        )
    with explained("TorchScript cannot compile the model."):
        return torch.jit.script(source.scriptable)


def _trace(source: Source) -> tuple[torch.jit.ScriptModule, list[Place], list[Place]]:
    """The trace, and the places where it froze something that depends on values, and on sizes."""
    with _ValueReads() as reads, torch.no_grad():
        source.module(*source.arguments(source.example))
    frozen = set(reads.unwarned)

    def note(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if category is torch.jit.TracerWarning and "registered as constants" not in str(message):
            frozen.add(_calling_line())

    with warnings.catch_warnings(action="always"), torch.no_grad():
        warnings.showwarning = note  # type: ignore[assignment]
        with explained("The model cannot be traced. Try --method script."):
            traced = torch.jit.trace(source.module, source.arguments(source.example), check_trace=False)
    places = sorted(place for place in frozen if not _only_validates(place))
    on_sizes = [place for place in places if place not in reads.places and not _is_trusted(place[0])]
    return traced, [place for place in places if place in reads.places], on_sizes


def _is_trusted(file: str) -> bool:
    folders = (sys.modules[name].__path__[0] for name in TRUSTED_LIBRARIES if name in sys.modules)
    return any(Path(file).is_relative_to(folder) for folder in folders)


def _only_validates(place: Place) -> bool:
    """Whether the line is an assert, or an `if` that only raises. Freezing those changes no answer."""
    file, line = place
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert | ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            return isinstance(node, ast.Assert) or isinstance(node.body[0], ast.Raise)
    return False


def _frozen(places: list[Place]) -> str:
    return f"The model's control flow depends on its data, and a trace would freeze it: {_quote(places)}."


def _quote(places: list[Place]) -> str:
    return "; ".join(f"{file}:{line} `{linecache.getline(file, line).strip()}`" for file, line in places[:3])
