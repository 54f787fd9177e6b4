"""Exports the trained state as a user would, and loads it strictly into an unwrapped model."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol.io import write_json
from repro.protocol.records import RELOAD, ReloadRecord
from repro.worker.capture.snapshot import all_gather, write_snapshot
from repro.worker.models.base import LocalShard
from repro.worker.rank_log import RankLog, Unsupported, describe_error
from repro.worker.wrapped_model import WrappedModel


def record_reload(model: WrappedModel, log: RankLog) -> None:
    """Record whether the state exports and loads, and the tensors that it gives. Every rank must call this."""
    log.enter("record")
    method, export = model.strategy.exporter(model.compiler.unwrap(model.module))
    record, state = ReloadRecord(method), {}
    try:
        state = export()
    except Exception as error:
        record = replace(record, export_error=describe_error(error), unsupported=isinstance(error, Unsupported))
    record = next((rank_record for rank_record in all_gather(record) if rank_record.export_error), record)
    reloaded: list[LocalShard] = []
    trained_buffers: list[LocalShard] = []
    if dist.get_rank() == 0 and not record.export_error:
        module = model.adapter.build(torch.device("cpu"))
        record = _load_strictly(module, state, record)
        fresh, persistent = WrappedModel.without_wrappers(module, model.adapter), module.state_dict()
        reloaded += [*fresh.parameters(), *(buffer for buffer in fresh.buffers() if buffer.spec.name in persistent)]
        trained_buffers += [buffer for buffer in model.buffers() if buffer.spec.name in persistent]
    write_snapshot(model.unwrapped.is_pooled, log.pass_folder, "end_buffers", trained_buffers)
    write_snapshot(model.unwrapped.is_pooled, log.pass_folder, "reloaded", reloaded)
    if dist.get_rank() == 0:
        write_json(log.pass_folder / RELOAD, record)


def _load_strictly(module: torch.nn.Module, state: dict[str, Any], record: ReloadRecord) -> ReloadRecord:
    """Load the state into the module, and return the record with the reasons added if that fails."""
    expected = module.state_dict()
    in_both = [key for key in expected if torch.is_tensor(expected[key]) and torch.is_tensor(state.get(key))]
    shapes = {key: (tuple(state[key].shape), tuple(expected[key].shape)) for key in in_both}
    try:
        module.load_state_dict(state, strict=True)
    except Exception as error:
        return replace(
            record,
            load_error=describe_error(error),
            missing=[key for key in expected if key not in state],
            unexpected=[key for key in state if key not in expected],
            shapes={key: pair for key, pair in shapes.items() if pair[0] != pair[1]},
        )
    return record
