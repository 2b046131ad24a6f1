"""ONNX's own node tests give their expected outputs after lowering, on the CPU."""

import warnings

import numpy as np
import onnx
import pytest
from support import codes, lowered, on_cpu

from qdqsel.frontend.dialects.later import NEWEST
from qdqsel.graph.ops import is_parameter
from qdqsel.policy.by_rules import patchable
from qdqsel.policy.operators import BY_FUNCTION_BODY

OPS = sorted({*patchable(), *BY_FUNCTION_BODY, "GRU", "LSTM", "RNN", "If", "Loop", "Scan"})
_PLAIN = {onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
# ONNX Runtime does not give this test's outputs either, and it is what the model means to our users.
_DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
# ONNX's tests of these are all in types or opsets that cannot run here. test_operators.py has rows for them.
_WITHOUT_A_CASE = {"Cast", "CastLike"}


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def is_usable(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    plain = all(value.type.tensor_type.elem_type in _PLAIN for value in values)
    return (
        (plain or "einsum" in case.name or "log_sum_exp" in case.name)
        and "training" not in case.name
        and case.model.opset_import[0].version >= 9
    )


def check(case, op):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST)
    for value in (*model.graph.input, *model.graph.output):  # some tests are in float64, which the HTP lacks
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    model.ir_version = min(model.ir_version, 11)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "a form from a later opset"
    node, (inputs, expected) = model.graph.node[0], case.data_sets[0]
    inputs, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
        for side in (inputs, expected)
    )
    inputs, expected = ([np.float32(x) if x.dtype == np.float64 else x for x in side] for side in (inputs, expected))
    feed = {value.name: np.asarray(array) for value, array in zip(model.graph.input, inputs)}
    stored = [name for slot, name in enumerate(node.input) if name and is_parameter(op, slot)]
    stored += node.input[1:2] if op in ("Conv", "ConvTranspose", "Pow", "OneHot") else []
    result = lowered(
        model, freeze={name: feed[name] for name in stored}, patch=[op] if op in patchable() else None, tolerance="1%"
    )
    row = next(row for row in result.report.groups if row.op == op)
    if "unbuildable" in codes(result.report):
        return "refused"
    if row.plan != "rewritten" or row.folded:
        return "not planned"
    if case.name in _DISPUTED:
        expected = list(on_cpu(model, [feed])[0].values())
    for got, want in zip(on_cpu(result.model, [feed])[0].values(), expected):
        want = np.float32(want) if want.dtype.name == "bfloat16" else want  # as our feeds hold it
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=max(case.atol, 1e-6), err_msg=case.name, strict=True)
    return "right"


@pytest.mark.parametrize("op", OPS)
def test_patched_ops_give_the_expected_outputs(node_tests, op):
    cases = [case for case in node_tests if case.model.graph.node[0].op_type == op and is_usable(case)]
    outcomes = {case.name: check(case, op) for case in cases}
    assert not [name for name, outcome in outcomes.items() if outcome == "refused" and "_mean" not in name]
    assert ("right" in outcomes.values()) == (op not in _WITHOUT_A_CASE)
