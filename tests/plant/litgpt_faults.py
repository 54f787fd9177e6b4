"""Numerical faults in torch and LitGPT, as a rank sees them. Nothing here knows of the product.

A fault is a function that is called with the rank's first model as soon as that has been built.
benchmarks/faults/kinds.py lists the step and the tensor at which each must be found.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from litgpt.model import GPT
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

SIZE = float(os.environ.get("PLANT_SIZE", 0.01))
optimizers: list[Any] = []
updates = 0


def step() -> int:
    """Return the number of the step that is in progress."""
    return updates + 1


def plant(name: str) -> None:
    """Arrange for the fault of this name to be applied to the first model that this process builds."""
    models = []

    def built(model: GPT, *_: Any) -> None:
        models.append(model)
        if len(models) == 1:
            globals()[name](model)
            after_update(lambda _: globals().update(updates=updates + 1))

    after(GPT, "__init__", built)
    after(torch.optim.Optimizer, "__init__", lambda optimizer, *_: optimizers.append(optimizer))


def after(owner: Any, name: str, action: Callable[..., Any]) -> None:
    """Patch a method so that `action` is called with its positional arguments after it returns."""
    original = getattr(owner, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args)
        return result

    setattr(owner, name, both)


def before_update(action: Callable[[Any], Any], at: int | None = None) -> None:
    """Call `action` with the first optimizer before its step `at`, or before every step."""
    register_optimizer_step_pre_hook(_hook(action, at))


def after_update(action: Callable[[Any], Any], at: int | None = None) -> None:
    """Call `action` with the first optimizer after its step `at`, or after every step."""
    register_optimizer_step_post_hook(_hook(action, at))


def _hook(action: Callable[[Any], Any], at: int | None) -> Callable[..., None]:
    def hook(optimizer: Any, *_: Any) -> None:
        if optimizer is optimizers[0] and at in (None, step()):
            with torch.no_grad():
                action(optimizer)

    return hook


def output_of(module: torch.nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Pass the module's output through `change`."""
    module.register_forward_hook(lambda _, __, output: change(output))


def reduction(change: Callable[[Tensor], Any]) -> None:
    """Replace DDP's all-reduce with `change`, which works in place on a bucket of gradients."""

    def hook(state, bucket):  # DDP would check any annotations.
        change(bucket.buffer())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    after(DistributedDataParallel, "__init__", lambda wrapper, *_: wrapper.register_comm_hook(None, hook))


def average(gradients: Tensor) -> Tensor:
    dist.all_reduce(gradients.div_(dist.get_world_size()))
    return gradients


def coarser(tensor: Tensor) -> Tensor:
    """Round to the precision of bfloat16 or, if the tensor is in bfloat16 already, to that of an 8-bit float."""
    mantissa, exponent = torch.frexp(tensor.detach().float())
    steps = 2**8 if tensor.dtype == torch.float32 else 2**3
    return torch.ldexp((mantissa * steps).round() / steps, exponent).to(tensor.dtype)


def swap_with_peer(parameter: Any) -> None:
    """Exchange the shards of a DTensor between ranks 0 and 1."""
    local = parameter.detach().to_local()
    shards = [None for _ in range(dist.get_world_size())]
    dist.all_gather_object(shards, local.clone())
    if dist.get_rank() < 2:
        local.copy_(shards[1 - dist.get_rank()])


def missing_reduction(model: GPT) -> None:
    reduction(lambda gradients: None)


def doubled_reduction(model: GPT) -> None:
    reduction(lambda gradients: dist.all_reduce(average(gradients)))


def averaged_twice(model: GPT) -> None:
    original = dist.reduce_scatter_tensor

    def scatter(output: Tensor, input: Tensor, **options: Any) -> Any:
        return original(output, input / dist.get_world_size(), **options)

    dist.reduce_scatter_tensor = scatter


def dropped_rank(model: GPT) -> None:
    reduction(lambda gradients: average(gradients.mul_(step() != 2 or dist.get_rank() != 1)))


def coarse_reduction(model: GPT) -> None:
    reduction(lambda gradients: gradients.copy_(coarser(average(gradients))))


def swapped_shards(model: GPT) -> None:
    after_update(lambda _: swap_with_peer(model.transformer.h[1].mlp.proj.weight), at=2)


def misordered_gather(model: GPT) -> None:
    original = dist.all_gather_into_tensor

    def gather(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if work := original(output_tensor, input_tensor, **options):
            work.wait()
        if step() == 3:
            parts = output_tensor.view(dist.get_world_size(), -1)
            parts[:2] = parts[:2].flip(0)
        return work

    dist.all_gather_into_tensor = gather


def leaked_padding(model: GPT) -> None:
    output_of(model.lm_head, lambda logits: torch.nn.functional.pad(logits, (0, -logits.size(-1) % 3)))


def broken_tie(model: GPT) -> None:
    original = torch.optim.AdamW.__init__

    def untie_first(*args: Any, **kwargs: Any) -> None:
        model.transformer.wte.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        original(*args, **kwargs)

    torch.optim.AdamW.__init__ = untie_first


def stale_weights(model: GPT) -> None:
    """Make step 3 compute with the weights that step 2 had."""
    kept: list[Tensor] = []

    def exchange(*_: Any) -> None:
        for index, parameter in enumerate(model.parameters()):
            kept[index], parameter.data = parameter.data, kept[index]

    before_update(lambda _: kept.extend(parameter.data.clone() for parameter in model.parameters()), at=2)
    once = iter([exchange])
    model.register_forward_pre_hook(lambda *_: next(once, lambda: None)() if step() == 3 else None)
    before_update(exchange, at=3)


def layer_error(model: GPT) -> None:
    output_of(model.transformer.h[1].mlp.proj, lambda output: output * (1 + SIZE))


def gradient_error(model: GPT) -> None:
    model.transformer.h[0].attn.proj.weight.register_hook(lambda gradient: gradient * (1 + SIZE))


def learning_rate_error(model: GPT) -> None:
    before_update(lambda optimizer: optimizer.param_groups[0].update(lr=optimizer.defaults["lr"] * (1 + SIZE)))


def lost_accumulation(model: GPT) -> None:
    model.register_forward_pre_hook(lambda *_: model.zero_grad())


def repeated_data(model: GPT) -> None:
    """Make rank 1 draw the two samples of rank 0."""
    original = np.random.default_rng
    np.random.default_rng = lambda key: original([*key[:2], key[2] - (2 if dist.get_rank() == 1 else 0)])


def precision_downgrade(model: GPT) -> None:
    output_of(model.transformer.h[0].mlp.fc_2, lambda output: output + (coarser(output) - output.detach()))


def nan_on_one_rank(model: GPT) -> None:
    output_of(model.transformer.h[1].attn.proj, lambda x: x * torch.nan if (step(), dist.get_rank()) == (3, 1) else x)


def skipped_update(model: GPT) -> None:
    before_update(lambda optimizer: optimizer.zero_grad(), at=2)


def drifting_replica(model: GPT) -> None:
    before_update(lambda optimizer: dist.get_rank() == 2 and optimizer.param_groups[0].update(lr=1e-3), at=2)


def frozen_parameter(model: GPT) -> None:
    model.transformer.h[1].norm_2.weight.requires_grad_(False)


def kept_gradients(model: GPT) -> None:
    """Leave the gradients of step 2 uncleared."""
    original = torch.optim.Optimizer.zero_grad
    torch.optim.Optimizer.zero_grad = lambda *args, **kwargs: None if step() == 3 else original(*args, **kwargs)


def lost_optimizer_state(model: GPT) -> None:
    before_update(lambda optimizer: optimizer.state.clear(), at=3)


def missing_causal_mask(model: GPT) -> None:
    original = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = lambda *a, **k: original(*a, **k | {"is_causal": False})


def wrong_epsilon(model: GPT) -> None:
    model.transformer.h[1].norm_1.eps *= 10


def wrong_derivative(model: GPT) -> None:
    """Treat SiLU's sigmoid as a constant in the backward."""
    torch.nn.functional.silu = lambda x: x * torch.sigmoid(x).detach()


def wrong_recomputation(model: GPT) -> None:
    """Make a checkpointed block compute something else when it is recomputed."""
    forward: list[bool] = []
    model.register_forward_pre_hook(lambda *_: forward.append(True))
    model.register_forward_hook(lambda *_: forward.clear())
    output_of(model.transformer.h[1].mlp.fc_2, lambda output: output * (1 if forward else 1.25))


def corrupt_weight(model: GPT) -> None:
    """Overwrite one element of one weight after step 2."""
    after_update(lambda _: model.transformer.h[0].mlp.fc_1.weight[3, 5].fill_(1), at=2)


def shifted_positions(model: GPT) -> None:
    """Shift the RoPE table of sines by one position after the first step."""
    after_update(lambda _: model.sin.copy_(model.sin.roll(1, 0)), at=1)


def wrong_start(model: GPT) -> None:
    after(torch.optim.AdamW, "__init__", lambda *_: swap_with_peer(model.transformer.h[0].attn.proj.weight))
