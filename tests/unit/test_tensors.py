import json
import math
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from repro.protocol.records import HISTORY, sample_stride
from repro.results.tensors import reassemble, spacing
from repro.worker.probes.history_pool import write_history
from repro.worker.probes.sketch import sketch_of
from tests.synthetic import Training, cut, history_rows

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)


@given(shapes, st.sampled_from(["whole", "flat", "rows", "dtensor"]), st.integers(1, 17), st.integers(1, 800))
def test_every_layout_gives_back_the_tensor(shape, layout, ranks, limit):
    tensor = np.arange(1, math.prod(shape) + 1).reshape(shape)

    logical = reassemble([[cut("t", tensor, layout, rank, ranks, limit)] for rank in range(ranks)])["t"]

    assert logical.defect is None
    assert [each.tolist() for each in logical.replicas] == [tensor.reshape(-1)[:: logical.first.stride].tolist()]


@given(shapes, st.sampled_from(["flat", "rows", "dtensor"]), st.integers(2, 17))
def test_a_lost_shard_is_a_defect(shape, layout, ranks):
    pieces = [[cut("t", np.ones(shape), layout, rank, ranks)] for rank in range(1, ranks)]
    assert reassemble([[], *pieces])["t"].defect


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
    assert sketch.tolist() == sketch_of(np, training.start["t"].reshape(-1), 0).tolist()
