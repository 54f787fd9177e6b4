"""Saves and loads a distributed checkpoint as PyTorch's own recipe does, and records the state on both sides of it."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as state_dicts

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import CheckpointConfig
from repro.worker.capture.snapshot import write_snapshot
from repro.worker.dtensor import placed_like
from repro.worker.models.base import LocalShard
from repro.worker.rank_log import RankLog, Unsupported
from repro.worker.train import TrainingObserver, TrainingState
from repro.worker.wrapped_model import WrappedModel


class Checkpointer(TrainingObserver):
    """Loads the checkpoint before the first step, or saves it after the last. It must be the first observer."""

    def __init__(self, model: WrappedModel, config: CheckpointConfig, log: RankLog) -> None:
        if model.job.compiler.kind == "thunder_jit":
            raise Unsupported("a model under thunder.jit has no distributed checkpoint here; use the check `reload`")
        self._model, self._config, self._log = model, config, log
        launch_folder = log.folder.parent
        self._folder = launch_folder.with_name(config.load_from or launch_folder.name) / records.CHECKPOINT

    def on_start(self, state: TrainingState) -> None:
        self._log.enter("checkpoint")
        module, self._optimizer = self._model.module, state.optimizer
        self._early_state_dict = state_dicts.get_model_state_dict(module) if self._config.reuses_state_dict else None
        if self._config.load_from:
            contents = self._contents()
            dcp.load(contents, checkpoint_id=self._folder)
            state_dicts.set_state_dict(
                module, self._optimizer, model_state_dict=contents["model"], optim_state_dict=contents["optimizer"]
            )
            for name, generator in self._generators().items():
                generator.set_state(contents[name])
            self._record_state()

    def on_finish(self) -> None:
        if not self._config.load_from:
            self._record_state()
            self._log.enter("checkpoint")
            dcp.save(self._contents(), checkpoint_id=self._folder)

    def _contents(self) -> dict[str, Any]:
        module = self._model.module
        return {
            "model": self._early_state_dict or state_dicts.get_model_state_dict(module),
            "optimizer": state_dicts.get_optimizer_state_dict(module, self._optimizer),
            **{name: generator.get_state() for name, generator in self._generators().items()},
        }

    def _generators(self) -> dict[str, torch.Generator]:
        """Return this rank's global generators by their keys. On another number of ranks, none is restored."""
        generators = self._model.adapter.generators() if self._model.job.ranks == self._config.saved_ranks else []
        return {f"random.{dist.get_rank()}.{generator.device.type}": generator for generator in generators}

    def _record_state(self) -> None:
        """Record what the recorder of values does not: the optimizer's state, the generators and the last buffers."""
        self._log.enter("record")
        model, moments, step_counts = self._model, [], {}
        for shard in model.parameters():
            for key, value in self._optimizer.state.get(shard.tensor, {}).items():
                if key == "step":
                    step_counts[shard.spec.name] = float(value)
                elif torch.is_tensor(value):
                    spec = replace(shard.spec, name=f"{key}:{shard.spec.name}")
                    moments.append(LocalShard(spec, placed_like(value, shard.tensor)))
        write_snapshot(model.unwrapped.is_pooled, self._log.pass_folder, "optimizer_state", moments)
        write_snapshot(model.unwrapped.is_pooled, self._log.pass_folder, "end_buffers", model.buffers())
        modules = {f"{name}.": module for name, module in model.unwrapped.modules.items()} | {"": model.inner}
        attributes = {prefix + key: value for prefix, module in modules.items() for key, value in vars(module).items()}
        own_generators = {
            name: _checksum([value]) for name, value in attributes.items() if isinstance(value, torch.Generator)
        }
        persistent = [
            prefix + key
            for prefix, module in modules.items()
            for key in module._buffers
            if key not in module._non_persistent_buffers_set
        ]
        state = records.CheckpointState(step_counts, _checksum(model.adapter.generators()), own_generators, persistent)
        write_json(self._log.pass_folder / records.CHECKPOINT_STATE, state)


def _checksum(generators: Iterable[torch.Generator]) -> int:
    return zlib.crc32(torch.cat([generator.get_state() for generator in generators]).numpy().tobytes())
