import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.protocol.records import HISTORY
from repro.protocol.shards import ShardLocation, ShardSpec, Split, sample_stride
from repro.results.tensors import reassemble, spacing
from repro.worker.capture.aggregate import write_history
from repro.worker.capture.sketch import sketch_of, stats_of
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
            location = ShardLocation.in_dtensor(0, shape, [Split(0, rank, ranks)])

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


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_quick_sketch_of_a_large_shard_is_the_sketch_of_its_snapshot(dtype):
    values, indices = np.random.default_rng(0).integers(-1000, 1000, 600_000).astype(dtype), range(77, 600_077)

    assert sketch_of(np, values, indices).tolist() == stats_of(np, values, indices).sketches[0].tolist()


@given(shapes, st.data(), st.integers(1, 4), st.integers(1, 4), st.integers(1, 800))
def test_the_blocks_of_a_2d_mesh_add_up_to_their_tensor(shape, data, dp_size, tp_size, limit):
    """Tensor parallelism splits any dimension, and FSDP2 then splits the rows of what is left."""
    tensor, dim = np.arange(1.0, math.prod(shape) + 1).reshape(shape), data.draw(st.integers(0, len(shape) - 1))

    def chunk(whole, axis, number, count):
        size = math.ceil(whole.shape[axis] / count)
        return whole.take(range(number * size, min((number + 1) * size, whole.shape[axis])), axis)

    ranks = []
    for dp_rank, tp_rank in np.ndindex(dp_size, tp_size):
        local = chunk(chunk(tensor, dim, tp_rank, tp_size), 0, dp_rank, dp_size)
        splits = [Split(0, dp_rank, dp_size, pieces=1 if dim else tp_size), Split(dim, tp_rank, tp_size)]
        spec = ShardSpec.at(ShardLocation.in_dtensor(0, shape, splits), "t", shape, "float32", local.shape, limit)
        spanned = np.zeros(spec.spanned_shape) if spec.runs else local
        for in_rows, in_local in spec.blocks() if spec.runs else ():
            spanned[in_rows] = local[in_local]
        ranks.append([(spec, spanned.reshape(-1)[spec.recorded_slice].copy)])
    whole = reassemble(ranks)["t"]

    assert whole.defect is None
    assert [replica.tolist() for replica in whole.replicas] == [tensor.reshape(-1)[:: whole.first.stride].tolist()]
    if ranks[1:]:
        assert reassemble([[], *ranks[1:]])["t"].defect, "the first shard is lost"


def test_a_strided_shard_has_its_share_of_each_piece():
    assert ShardLocation.in_dtensor(0, (8, 3), [Split(0, 1, 2, pieces=2)]).runs == (((2, 4), (6, 8)), ((0, 3),))


@pytest.mark.parametrize(
    ("columns", "local_shape", "defect"),
    [(0, (2, 2), "has shards that overlap"), (1, (2, 3), "has a shard of (2, 3), where its placements give (2, 2)")],
)
def test_blocks_that_do_not_tile_their_tensor_say_how(columns, local_shape, defect):
    locations = [ShardLocation.in_dtensor(0, (2, 4), [Split(1, rank, 2)]) for rank in (0, columns)]
    specs = [
        ShardSpec.at(place, "t", (2, 4), "float32", local, 99)
        for place, local in zip(locations, [(2, 2), local_shape], strict=True)
    ]
    assert ShardSpec.tiling_defect(specs) == defect


def test_ranks_that_disagree_on_a_shape_are_a_defect_and_no_error():
    shards = [cut("t", np.ones(size), "whole", rank, 2) for rank, size in enumerate((2, 5))]
    tensor = reassemble([[(spec, values.copy)] for spec, values in shards])["t"]
    assert (tensor.finite(), tensor.defect) == (True, "is (5,) on rank 1 and (2,) elsewhere")
