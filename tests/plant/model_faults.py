"""Numerical faults in torch and in a model, as a rank sees them. Nothing here knows of the product.

A fault is a function that is called with the rank's first model as soon as that has been built.
benchmarks/faults/kinds.py lists the step and the tensor at which each must be found. The model is
LitGPT's, unless ARCHITECTURE names one of transformers.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

SIZE = float(os.environ.get("PLANT_SIZE", 0.01))
ARCHITECTURE = os.environ.get("ARCHITECTURE", "litgpt")
CLASSES = {"litgpt": "GPT", "gpt2": "GPT2LMHeadModel", "bert": "BertForMaskedLM", "vit": "ViTForImageClassification"}
BLOCKS = {"litgpt": "transformer.h", "gpt2": "transformer.h", "bert": "bert.encoder.layer", "vit": "vit.layers"}
PARTS = {  # Each part's name in these four, in that order.
    "head": ("lm_head", "lm_head", "cls.predictions.decoder", "classifier"),
    "embedding": ("transformer.wte", "transformer.wte", "bert.embeddings.word_embeddings", None),
    "attention_out": ("attn.proj", "attn.c_proj", "attention.output.dense", "attention.o_proj"),
    "mlp_in": ("mlp.fc_1", "mlp.c_fc", "intermediate.dense", "mlp.fc1"),
    "mlp_up": ("mlp.fc_2", "mlp.c_fc", "intermediate.dense", "mlp.fc1"),
    "activation": (None, "mlp.act", "intermediate.intermediate_act_fn", "mlp.activation_fn"),
    "mlp_out": ("mlp.proj", "mlp.c_proj", "output.dense", "mlp.fc2"),
    "first_norm": ("norm_1", "ln_1", "attention.output.LayerNorm", "layernorm_before"),
    "second_norm": ("norm_2", "ln_2", "output.LayerNorm", "layernorm_after"),
}
optimizers: list[Any] = []
updates = 0


def step() -> int:
    """Return the number of the step that is in progress."""
    return updates + 1


def part(model: Module, name: str, layer: int | None = None) -> Module:
    """Return a part of the model, or of one of its layers."""
    path = PARTS[name][list(CLASSES).index(ARCHITECTURE)]
    return model.get_submodule(path if layer is None else f"{BLOCKS[ARCHITECTURE]}.{layer}.{path}")


def plant(name: str) -> None:
    """Arrange for the fault of this name to be applied to the first model that this process builds."""
    models = []

    def built(model: Module, *_: Any) -> None:
        models.append(model)
        if len(models) == 1:
            globals()[name](model)
            after_update(lambda _: globals().update(updates=updates + 1))

    module = (
        "litgpt.model" if ARCHITECTURE == "litgpt" else f"transformers.models.{ARCHITECTURE}.modeling_{ARCHITECTURE}"
    )
    after(getattr(import_module(module), CLASSES[ARCHITECTURE]), "__init__", built)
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


def missing_reduction(model: Module) -> None:
    reduction(lambda gradients: None)


def doubled_reduction(model: Module) -> None:
    reduction(lambda gradients: dist.all_reduce(average(gradients)))


def averaged_twice(model: Module) -> None:
    original = dist.reduce_scatter_tensor

    def scatter(output: Tensor, input: Tensor, **options: Any) -> Any:
        return original(output, input / dist.get_world_size(), **options)

    dist.reduce_scatter_tensor = scatter


def dropped_rank(model: Module) -> None:
    reduction(lambda gradients: average(gradients.mul_(step() != 2 or dist.get_rank() != 1)))


def coarse_reduction(model: Module) -> None:
    reduction(lambda gradients: gradients.copy_(coarser(average(gradients))))


def swapped_shards(model: Module) -> None:
    after_update(lambda _: swap_with_peer(part(model, "mlp_out", 1).weight), at=2)


def misordered_gather(model: Module) -> None:
    original = dist.all_gather_into_tensor

    def gather(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if work := original(output_tensor, input_tensor, **options):
            work.wait()
        if step() == 3:
            parts = output_tensor.view(dist.get_world_size(), -1)
            parts[:2] = parts[:2].flip(0)
        return work

    dist.all_gather_into_tensor = gather


def leaked_padding(model: Module) -> None:
    if ARCHITECTURE == "litgpt":
        output_of(model.lm_head, lambda logits: torch.nn.functional.pad(logits, (0, -logits.size(-1) % 3)))
    else:  # transformers would refuse further logits, so the padding takes the place of the last real one.
        output_of(part(model, "head"), lambda logits: torch.nn.functional.pad(logits[..., :-1], (0, 1)))


def broken_tie(model: Module) -> None:
    original = torch.optim.AdamW.__init__

    def untie_first(*args: Any, **kwargs: Any) -> None:
        part(model, "embedding").weight = torch.nn.Parameter(part(model, "head").weight.detach().clone())
        original(*args, **kwargs)

    torch.optim.AdamW.__init__ = untie_first


def stale_weights(model: Module) -> None:
    """Make step 3 compute with the weights that step 2 had."""
    kept: list[Tensor] = []

    def exchange(*_: Any) -> None:
        for index, parameter in enumerate(model.parameters()):
            kept[index], parameter.data = parameter.data, kept[index]

    before_update(lambda _: kept.extend(parameter.data.clone() for parameter in model.parameters()), at=2)
    once = iter([exchange])
    model.register_forward_pre_hook(lambda *_: next(once, lambda: None)() if step() == 3 else None)
    before_update(exchange, at=3)


def layer_error(model: Module) -> None:
    output_of(part(model, "mlp_out", 1), lambda output: output * (1 + SIZE))


def gradient_error(model: Module) -> None:
    part(model, "attention_out", 0).weight.register_hook(lambda gradient: gradient * (1 + SIZE))


def learning_rate_error(model: Module) -> None:
    before_update(lambda optimizer: optimizer.param_groups[0].update(lr=optimizer.defaults["lr"] * (1 + SIZE)))


def lost_accumulation(model: Module) -> None:
    model.register_forward_pre_hook(lambda *_: model.zero_grad())


def repeated_data(model: Module) -> None:
    """Make rank 1 draw the two samples of rank 0."""
    name = "default_rng" if ARCHITECTURE == "litgpt" else "SeedSequence"
    original = getattr(np.random, name)
    setattr(np.random, name, lambda key: original([*key[:2], key[2] - (2 if dist.get_rank() == 1 else 0)]))


def precision_downgrade(model: Module) -> None:
    output_of(part(model, "mlp_up", 0), lambda output: output + (coarser(output) - output.detach()))


def nan_on_one_rank(model: Module) -> None:
    output_of(part(model, "attention_out", 1), lambda x: x * torch.nan if (step(), dist.get_rank()) == (3, 1) else x)


def skipped_update(model: Module) -> None:
    before_update(lambda optimizer: optimizer.zero_grad(), at=2)


def drifting_replica(model: Module) -> None:
    before_update(lambda optimizer: dist.get_rank() == 2 and optimizer.param_groups[0].update(lr=1e-3), at=2)


def frozen_parameter(model: Module) -> None:
    part(model, "second_norm", 1).weight.requires_grad_(False)


def kept_gradients(model: Module) -> None:
    """Leave the gradients of step 2 uncleared."""
    original = torch.optim.Optimizer.zero_grad
    torch.optim.Optimizer.zero_grad = lambda *args, **kwargs: None if step() == 3 else original(*args, **kwargs)


def lost_optimizer_state(model: Module) -> None:
    before_update(lambda optimizer: optimizer.state.clear(), at=3)


def missing_causal_mask(model: Module) -> None:
    """Drop the causal mask, or add one where the model has none."""
    original, is_causal = torch.nn.functional.scaled_dot_product_attention, ARCHITECTURE in ("bert", "vit")
    torch.nn.functional.scaled_dot_product_attention = lambda *a, **k: original(*a, **k | {"is_causal": is_causal})


def wrong_epsilon(model: Module) -> None:
    part(model, "first_norm", 1).eps = 1e-4


def wrong_derivative(model: Module) -> None:
    """Treat the gate of the activation, SiLU or GELU, as a constant in the backward."""
    if ARCHITECTURE == "litgpt":
        torch.nn.functional.silu = lambda x: x * torch.sigmoid(x).detach()
    else:
        activation = part(model, "activation", 1)
        activation.register_forward_hook(
            lambda _, x, y: y.detach() + (x[0] - x[0].detach()) * torch.special.ndtr(x[0]).detach()
        )


def wrong_recomputation(model: Module) -> None:
    """Make a checkpointed block compute something else when it is recomputed."""
    forward: list[bool] = []
    model.register_forward_pre_hook(lambda *_: forward.append(True))
    model.register_forward_hook(lambda *_: forward.clear())
    output_of(part(model, "mlp_up", 1), lambda output: output * (1 if forward else 1.25))


def corrupt_weight(model: Module) -> None:
    """Overwrite one element of one weight after step 2."""
    after_update(lambda _: part(model, "mlp_in", 0).weight[3, 5].fill_(1), at=2)


def shifted_positions(model: Module) -> None:
    """Shift the table of positions, which in LitGPT is RoPE's sines, by one position after the first step."""

    def shift(_: Any) -> None:
        tables = (tensor for name, tensor in model.named_parameters() if "position" in name or "wpe" in name)
        table = model.sin if ARCHITECTURE == "litgpt" else next(tables)
        table.copy_(table.roll(1, -2))

    after_update(shift, at=1)


def wrong_start(model: Module) -> None:
    after(torch.optim.AdamW, "__init__", lambda *_: swap_with_peer(part(model, "attention_out", 0).weight))
