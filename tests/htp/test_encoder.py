"""`choose` gives a table and changes nothing; `apply` writes whatever the table says."""

import numpy as np
import onnx_ir as ir
import pytest
from support import on_cpu, ops

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import U8, U16, Encoding, Interval
from qdqsel.htp.bounds import Observed
from qdqsel.htp.encoder import choose
from qdqsel.htp.precision import Precision
from qdqsel.htp.table import apply
from qdqsel.htp.weights import INT8_WEIGHTS, INT16_WEIGHTS, Granularity, WeightFormat
from qdqsel.pipeline.opening import open_job
from qdqsel.sweeps.small_models import from_text


@pytest.fixture
def layer(d):
    model, feeds = from_text("[mix] h = MatMul(x, w)  y = Relu(h)", {"x": d(), "w": d.weight(8, 6)})
    return open_job(model, {}).prepared, feeds


def table_for(model, weights=INT8_WEIGHTS):
    table, unbounded = choose(dict.fromkeys(model.graph, Precision(U16, weights)), {"x": Observed(Interval(-2, 2))})
    assert not unbounded
    return table


def test_choosing_changes_nothing_and_an_edit_of_the_table_reaches_the_model(layer):
    model, feeds = layer
    before = ir.to_proto(model)
    table = table_for(model)
    assert ir.to_proto(model) == before
    assert table["y"].saturated  # the encoding of h starts at zero
    table["h"].result = Encoding.of(0.5, 0, U8)
    apply(Editor(model), table)
    assert ops(model) == ["MatMul"]
    expected = np.rint(on_cpu(before, feeds)[0]["y"] * 2) / 2
    assert np.mean(on_cpu(model, feeds)[0]["y"] == expected) > 0.9


@pytest.mark.parametrize(
    ("weights", "dtype", "scales"),
    [(INT8_WEIGHTS, "int8", 6), (INT16_WEIGHTS, "int16", 1), (WeightFormat(8, Granularity.TENSOR), "int8", 1)],
)
def test_a_weight_format_sets_the_type_and_the_number_of_scales(layer, weights, dtype, scales):
    (encoding,) = table_for(layer[0], weights)["w"].readers["mix", 1]
    assert (encoding.dtype, encoding.scale.size) == (dtype, scales)


def test_what_nothing_bounds_is_left_in_float(layer):
    model, _ = layer
    assert choose(dict.fromkeys(model.graph, Precision(U16))) == ({}, list(model.graph))


def test_no_steps_are_spent_on_what_a_gelu_flattens(d):
    model = open_job(from_text("h = Neg(x)  y = Gelu(h)", {"x": d()}).model, {}).prepared
    table, _ = choose(dict.fromkeys(model.graph, Precision(U16)), {"x": Observed(Interval(-10, 400))})
    assert table["h"].result.interval == pytest.approx((-6, 10), abs=1e-3)
