"""Applies a plan of tensor parallelism with PyTorch's own styles, and adds sequence parallelism to it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch.distributed.tensor import parallel

from repro.worker import compat
from repro.worker.rank_log import Unsupported

Style = Literal["colwise", "colwise_gather", "rowwise", "rowwise_split", "shared_by_heads"]
"""How one module is split.

- `colwise`, `rowwise`: by output features, which stay split, or by input features, which arrive split.
- `colwise_gather`, `rowwise_split`: the same, but its input and its output are both whole.
- `shared_by_heads`: not at all, but each rank applies it to its own heads, so its gradient is a sum over the ranks.
"""
_SEQUENCE_DIM = 1


def apply_plan(
    model: torch.nn.Module, mesh: Any, plan: Mapping[str, Style], blocks: tuple[type, ...], sequence_parallel: bool
) -> None:
    """Split the modules that `plan` names. One whose weight is tied to another module's stays whole."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    styles = {model.get_submodule(name): style for name, style in plan.items()}
    layers: list[Any] = [module for module in model.modules() if sequence_parallel and isinstance(module, blocks)]
    in_layers = {module for layer in layers for module in layer.modules()}
    for name, module in zip(plan, styles, strict=True):
        _require_even_split(name, module, styles[module], mesh.size())
        if all(uses[id(parameter)] == 1 for parameter in module.parameters()):
            parallel.parallelize_module(module, mesh, _torch_style(styles[module], module in in_layers))
    if layers:
        _split_sequence(layers, mesh, styles)


def _require_even_split(name: str, module: torch.nn.Module, style: Style, ranks: int) -> None:
    """Refuse a local output of uneven size, from which torch would infer a wrong shape for the next layer."""
    if style == "colwise" and (features := module.weight.shape[0]) % ranks:
        raise Unsupported(f"tp_size {ranks} does not divide the {features} output features of {name}")


def _torch_style(style: Style, scatters_sequence: bool) -> Any:
    dtensor = compat.dtensor_module()
    output = dtensor.Shard(_SEQUENCE_DIM) if scatters_sequence else dtensor.Replicate()
    if style == "shared_by_heads":
        return parallel.SequenceParallel(sequence_dim=-2, use_local_output=True)
    if style.startswith("colwise"):
        return parallel.ColwiseParallel(output_layouts=dtensor.Replicate() if style == "colwise_gather" else None)
    inputs = dtensor.Replicate() if style == "rowwise_split" else None
    return parallel.RowwiseParallel(input_layouts=inputs, output_layouts=output)


def _split_sequence(layers: list[torch.nn.Module], mesh: Any, styles: Mapping[torch.nn.Module, Style]) -> None:
    """Give each rank its part of the sequence from the first layer to the last, except in attention and the MLP."""
    dtensor = compat.dtensor_module()
    whole, split = dtensor.Replicate(), dtensor.Shard(_SEQUENCE_DIM)

    def moved(source: Any, target: Any, hidden: torch.Tensor) -> torch.Tensor:
        if source is whole and hidden.shape[_SEQUENCE_DIM] % mesh.size():
            raise Unsupported(f"sequence_parallel needs a sequence length that tp_size {mesh.size()} divides")
        return (
            dtensor.DTensor.from_local(hidden, mesh, [source], run_check=False).redistribute(mesh, [target]).to_local()
        )

    def move_input(source: Any, target: Any, _: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if args:
            return (moved(source, target, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": moved(source, target, kwargs["hidden_states"])}

    def gather_output(_: torch.nn.Module, args: Any, output: Any) -> Any:
        return (
            (moved(split, whole, output[0]), *output[1:]) if isinstance(output, tuple) else moved(split, whole, output)
        )

    layers[0].register_forward_pre_hook(partial(move_input, whole, split), with_kwargs=True)
    layers[-1].register_forward_hook(gather_output)
    for part, is_norm in _parts(layers, styles):
        if is_norm:
            parallel.parallelize_module(part, mesh, parallel.SequenceParallel(use_local_output=True))
        else:
            part.register_forward_pre_hook(partial(move_input, split, whole), with_kwargs=True)


def _parts(layers: list[torch.nn.Module], styles: Mapping[torch.nn.Module, Style]) -> Iterator[tuple[Any, bool]]:
    """Yield each child of the layers that has parameters, and whether it is a norm."""
    for part in (child for layer in layers for child in layer.children() if list(child.parameters())):
        row_splits = sum(styles.get(module, "").startswith("rowwise") for module in part.modules())
        is_norm = all(parameter.ndim == 1 for parameter in part.parameters())
        if row_splits != (0 if is_norm else 1):
            raise Unsupported(
                f"sequence_parallel needs layers of norms, attention and an MLP, not {type(part).__name__}"
            )
        yield part, is_norm
