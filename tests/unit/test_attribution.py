from repro.worker.memory.attribution import BlockLabel, ModuleCode, PhaseMark, ReturnedTensor, TensorOrigin, attribute

CODE = [ModuleCode("MLP", "model.py", range(10, 20))]
MARK = ("alloc", 99, 1, "mark_phase")


def history(*events):
    return [
        {
            "action": action,
            "addr": address,
            "size": size,
            "frames": [{"name": name, "filename": "model.py", "line": 12}],
        }
        for action, address, size, name in events
    ]


def test_each_block_at_the_peak_gets_its_kind():
    marks = [
        PhaseMark("forward", {1: BlockLabel("parameters", "head"), 2: BlockLabel("optimizer state", "head")}),
        PhaseMark("backward", {}),
        PhaseMark("optimizer", {7: BlockLabel("gradients", "head")}),
    ]
    events = history(
        MARK,
        ("alloc", 4, 8, "foreach_all_gather"),
        ("alloc", 5, 100, "forward"),
        ("free_requested", 5, 100, "forward"),
        ("alloc", 5, 16, "forward"),  # The same address, and another block.
        MARK,
        ("alloc", 6, 32, "backward"),
        ("alloc", 7, 64, "backward"),
        ("alloc", 8, 128, "backward"),
        ("free_requested", 6, 32, "backward"),
        ("free_requested", 5, 16, "backward"),
        ("free_requested", 8, 128, "foreach_reduce"),
        ("free_requested", 4, 8, "reshard"),
        MARK,
        ("free_requested", 7, 64, "zero_grad"),
    )

    breakdown = attribute({1: 1, 2: 2, 3: 4}, events, marks, CODE)

    assert breakdown.phase == "backward"
    assert [(share.kind, share.module, share.size) for share in breakdown.shares] == [
        ("gradients", "MLP", 128),
        ("gradients", "head", 64),
        ("temporaries", "MLP", 32),
        ("saved for backward", "MLP", 16),
        ("gathered parameters", None, 8),
        ("unattributed", None, 4),
        ("optimizer state", "head", 2),
        ("parameters", "head", 1),
    ]


def test_a_tensor_is_matched_with_the_block_that_had_its_address_when_it_was_seen():
    events = history(
        MARK,
        ("alloc", 5, 16, "forward"),
        ("free_requested", 5, 16, "forward"),
        ("alloc", 5, 16, "forward"),
        ("alloc", 6, 16, "forward"),
    )
    first, second = (
        TensorOrigin((4,), "float32", "aten::mul", "eager"),
        TensorOrigin((8,), "bfloat16", "aten::tanh", "eager"),
    )

    breakdown = attribute(
        {}, events, [PhaseMark("forward", {})], CODE, [ReturnedTensor(2, 5, first), ReturnedTensor(4, 5, second)]
    )

    assert [(group.dtype, group.made_by) for group in breakdown.tensors] == [("bfloat16", "aten::tanh"), (None, None)]
