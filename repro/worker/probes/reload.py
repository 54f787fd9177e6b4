"""Exports the trained state as a user would, and loads it strictly into a plain model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import write_json
from repro.worker.probes.gather import from_all
from repro.worker.probes.snapshot import snapshot_writer
from repro.worker.recorder import Recorder
from repro.worker.unsupported import Unsupported
from repro.worker.wrapped_model import LocalShard, WrappedModel


def record_reload(subject: WrappedModel, recorder: Recorder) -> None:
    recorder.enter("record")
    method, export = subject.scheme.exporter(subject.compiler.unwrap(subject.module))
    found, state = records.ReloadRecord(method), {}
    try:
        state = export()
    except Exception as error:
        found = replace(found, export_error=_text(error), unsupported=isinstance(error, Unsupported))
    found = next((each for each in from_all(found) if each.export_error), found)
    loaded: list[LocalShard] = []
    buffers: list[LocalShard] = []
    if dist.get_rank() == 0 and not found.export_error:
        plain = subject.task.build(torch.device("cpu"))
        found = _load(plain, state, found)
        fresh, kept = WrappedModel.unwrapped(plain, subject.task), plain.state_dict()
        loaded += [*fresh.parameters(), *(each for each in fresh.buffers() if each.piece.name in kept)]
        buffers += [each for each in subject.buffers() if each.piece.name in kept]
    snapshot_writer(subject.task.job)(recorder.pass_folder, "end_buffers", buffers)
    snapshot_writer(subject.task.job)(recorder.pass_folder, "reloaded", loaded)
    if dist.get_rank() == 0:
        write_json(recorder.pass_folder / records.RELOAD, found)


def _load(plain: torch.nn.Module, state: dict[str, Any], found: records.ReloadRecord) -> records.ReloadRecord:
    wanted = plain.state_dict()
    both = [key for key in wanted if torch.is_tensor(wanted[key]) and torch.is_tensor(state.get(key))]
    shapes = {key: (tuple(state[key].shape), tuple(wanted[key].shape)) for key in both}
    try:
        plain.load_state_dict(state, strict=True)
    except Exception as error:
        return replace(
            found,
            load_error=_text(error),
            missing=[key for key in wanted if key not in state],
            unexpected=[key for key in state if key not in wanted],
            shapes={key: pair for key, pair in shapes.items() if pair[0] != pair[1]},
        )
    return found


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
