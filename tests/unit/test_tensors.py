import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.protocol.records import HISTORY
from repro.protocol.shards import ShardLocation, ShardSpec, sample_stride
from repro.results.tensors import reassemble, spacing
from repro.worker.capture.aggregate import write_history
from repro.worker.capture.sketch import sketch_of
from tests.synthetic import Training, cut, history_rows

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)


@given(shapes, st.sampled_from(["whole", "flat", "rows", "dtensor"]), st.integers(1, 17), st.integers(1, 800))
def test_every_layout_gives_back_the_tensor(shape, layout, ranks, limit):
    tensor = np.arange(1, math.prod(shape) + 1).reshape(shape)

    shards = (cut("t", tensor, layout, rank, ranks, limit) for rank in range(ranks))
    logical = reassemble([[(spec, values.copy)] for spec, values in shards])["t"]

    assert logical.defect is None
    assert [replica.tolist() for replica in logical.replicas] == [tensor.reshape(-1)[:: logical.first.stride].tolist()]


@given(shapes, st.sampled_from(["flat", "rows", "dtensor"]), st.integers(2, 17))
def test_a_lost_shard_is_a_defect(shape, layout, ranks):
    pieces = [[cut("t", np.ones(shape), layout, rank, ranks)] for rank in range(1, ranks)]
    assert reassemble([[], *pieces])["t"].defect


@given(shapes, st.sampled_from(["rows", "dtensor"]), st.integers(1, 17), st.integers(1, 800))
def test_a_shard_spec_selects_what_was_worked_out_without_it(shape, layout, ranks, limit):
    tensor = np.arange(math.prod(shape)).reshape(shape)
    for rank in range(ranks):
        expected, sample = cut("t", tensor, layout, rank, ranks, limit)
        if layout == "rows":
            location = ShardLocation.in_padded_rows(0, expected.local_shape, rank)
        else:
            location = ShardLocation.in_dtensor(0, shape, rank, ranks)

        spec = ShardSpec.at(location, "t", shape, "bfloat16", expected.local_shape, limit)

        assert spec == expected
        padded = np.full(math.prod(spec.local_shape), -1)
        padded[spec.local_slice] = tensor.reshape(-1)[spec.logical_slice]
        assert padded[spec.local_slice].tolist() == list(spec.indices)
        assert padded[spec.recorded_slice].tolist() == sample.tolist() == list(spec.recorded)
        assert tensor.reshape(-1)[:: spec.stride][spec.place_in_sample].tolist() == sample.tolist()


@pytest.mark.parametrize(
    ("change", "defect"),
    [
        ({}, None),
        ({"offset": 3}, "has shards that overlap at element 4"),
        ({"offset": 5}, "has shards that leave a gap at element 4"),
        ({"count": 2}, "has shards that hold 6 of its 8 elements"),
        ({"local_shape": (4, 2)}, "has shards that hold 4 elements too many"),
    ],
)
def test_shards_that_do_not_tile_their_tensor_say_how(change, defect):
    first, second = (cut("t", np.ones((4, 2)), "rows", rank, 2)[0] for rank in range(2))
    assert ShardSpec.tiling_defect([replace(second, **change), first]) == defect


def test_a_sample_reaches_every_column():
    stride = sample_stride(128256 * 4096, 8192)
    assert len({index % 4096 for index in range(0, 128256 * 4096, stride)}) == 4096


def test_spacing_is_that_of_the_coarser_dtype():
    assert spacing(np.array([5.0, 0.0]), "float32", "bfloat16").tolist() == [0.03125, 0.0]
    assert spacing(np.array([1.0]), "float32").tolist() == [np.finfo(np.float32).eps]


@given(shapes, st.sampled_from(["whole", "flat", "rows", "dtensor"]), st.integers(1, 17))
def test_every_layout_gives_the_same_history(shape, layout, ranks):
    training = Training(layout, *({"t": np.arange(1.0, math.prod(shape) + 1).reshape(shape)} for _ in range(3)))

    write_history(Path(), [[history_rows(training, 0, rank, ranks) for rank in range(ranks)]])

    with np.load(HISTORY) as arrays:
        (entry,), (sketch,) = json.loads(arrays["index"].tobytes()), arrays["sketches"]
    assert (entry["elements"], entry["spread"]) == (math.prod(shape), 0)
    assert sketch.tolist() == sketch_of(np, training.start["t"].reshape(-1), range(math.prod(shape))).tolist()
