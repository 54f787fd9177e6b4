"""Measures the two tensors of the comparison that has ended a script.

Nothing is observed while the script runs. Afterwards the tensors are still in the frames of its traceback: as the
arguments of `torch.testing.assert_close`, or as the operands in a line such as `assert torch.allclose(a, b)`.
"""

import ast
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from repro.protocol.records import FailedComparison

_COMPARISONS = ("equal", "allclose")
_HARMLESS_METHODS = ("cpu", "float", "double", "detach", "clone", "to", "to_local", "contiguous", "flatten")
"""The methods that an operand may call. Any other call could change something or start a collective."""
_MOST_NODES = 100_000


def failed_comparison(error: BaseException, case_folder: Path) -> FailedComparison | None:
    """Return how the tensors differ whose comparison raised the error, or None if it has no such tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(error, AssertionError):
        return None
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    if frame.f_code.co_name == "assert_close" and "torch" in Path(frame.f_code.co_filename).parts:
        sides = [frame.f_locals["actual"], frame.f_locals["expected"]]
    elif Path(frame.f_code.co_filename).parent == case_folder:
        sides = _operands(frame, line)
    else:
        return None
    are_floats = len(sides) == 2 and all(_is_local(torch, side) and side.is_floating_point() for side in sides)
    return _measure(torch, *sides) if are_floats and sides[0].shape == sides[1].shape and sides[0].numel() else None


def _is_local(torch: Any, value: Any) -> bool:
    """Return whether a value is a tensor that this rank can read alone. Reading a DTensor could start a collective.

    The output of tensor parallelism is an AsyncCollectiveTensor, for whose collective the comparison has waited.
    """
    return type(value) in (torch.Tensor, torch.nn.Parameter) or type(value).__name__ == "AsyncCollectiveTensor"


def _operands(frame: FrameType, line: int) -> list[Any]:
    """Evaluate again the two sides of the assertion at a line, if it is one comparison with harmless operands."""
    tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
    asserts = (node for node in ast.walk(tree) if isinstance(node, ast.Assert))
    test = next((node.test for node in asserts if node.lineno <= line <= (node.end_lineno or 0)), None)
    if not (isinstance(test, ast.Call) and isinstance(test.func, ast.Attribute) and test.func.attr in _COMPARISONS):
        return []
    operands = (test.args if ast.unparse(test.func.value) == "torch" else [test.func.value, *test.args])[:2]
    calls = [node.func for operand in operands for node in ast.walk(operand) if isinstance(node, ast.Call)]
    if not all(isinstance(call, ast.Attribute) and call.attr in _HARMLESS_METHODS for call in calls):
        return []
    return [eval(ast.unparse(operand), frame.f_globals, frame.f_locals) for operand in operands]


def _measure(torch: Any, *sides: Any) -> FailedComparison:
    first, second = (side.detach().cpu().double().flatten() for side in sides)
    differences = torch.where(first == second, 0.0, (first - second).abs())
    magnitudes = torch.minimum(first.abs(), second.abs())
    relative = torch.where(differences == 0, 0.0, differences / (magnitudes + magnitudes.median()))
    index = differences.argmax()
    values = (first[index].item(), second[index].item())
    return FailedComparison(
        differences[index].item(), values, relative.max().item(), coarsest_dtype_behind(torch, sides)
    )


def coarsest_dtype_behind(torch: Any, tensors: Sequence[Any]) -> str:
    """Return the least precise dtype of the tensors and their autograd graphs. A float32 loss may hide bfloat16."""
    seen: set[Any] = set()
    dtypes, waiting = {tensor.dtype for tensor in tensors}, [tensor.grad_fn for tensor in tensors]
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            dtypes |= {metadata.dtype for metadata in getattr(node, "_input_metadata", ())}
            waiting += [following for following, _ in node.next_functions]
    floating = [dtype for dtype in dtypes if dtype.is_floating_point]
    return str(max(floating, key=lambda dtype: torch.finfo(dtype).eps)).removeprefix("torch.")
