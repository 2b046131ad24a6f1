"""Whose fault is it? A bad node is the user's, a refusal is a builder's, and anything else is ours."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import FLOAT_MODEL, cli, lowered, parse

import qdqsel
from qdqsel.builders.registry import BUILDERS
from qdqsel.errors import InternalError
from qdqsel.graph.emitter import Unbuildable
from qdqsel.policy import every_op
from qdqsel.policy.rule import Rule

SOFTSIGN = parse("g (float[2] x) => (float[2] y) { y = Softsign(x) }")
PLANTED = """
from qdqsel.builders.registry import BUILDERS
from qdqsel.cli import main
BUILDERS["Softsign"] = lambda e, x: x.no_such_method()
main()
"""


@pytest.mark.parametrize(
    "bug",
    [lambda e, x: x.no_such_method(), lambda e, x: x.shape[5], lambda e: None, lambda e, x: x + np.zeros(3)],
    ids=["typo", "index", "signature", "invalid node"],
)
def test_a_bug_in_a_builder_is_reported_as_ours(monkeypatch, tmp_path, bug):
    monkeypatch.setitem(BUILDERS, "Softsign", bug)
    for call in (lambda: qdqsel.lower(SOFTSIGN, tmp_path / "o.onnx"), lambda: qdqsel.InferenceSession(SOFTSIGN)):
        with pytest.raises(InternalError, match="Please report it") as failure:
            call()
        assert not isinstance(failure.value, qdqsel.QdqselError)
    assert not list(tmp_path.iterdir())


def test_a_bug_in_a_condition_is_reported_as_ours(monkeypatch):
    monkeypatch.setattr(every_op, "OBSTACLES", [Rule("", "dynamic-shape", lambda group: group.typo)])
    with pytest.raises(InternalError, match="AttributeError"):
        qdqsel.audit(SOFTSIGN, static=True)


def test_the_command_line_gives_our_bugs_a_status_of_their_own(tmp_path):
    onnx.save(SOFTSIGN, tmp_path / "m.onnx")
    command = [sys.executable, "-c", PLANTED, "lower", "m.onnx", "-o", "o.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (3, True)
    assert "our bug" in done.stderr.splitlines()[-1]


def test_a_builder_that_refuses_costs_only_its_path(monkeypatch):
    def refuse(e, x):
        raise Unbuildable("of the weather")

    monkeypatch.setitem(BUILDERS, "Softsign", refuse)
    (row,) = lowered(SOFTSIGN).report.groups
    assert (row.plan, row.reasons[-1].code) == ("cpu", "unbuildable")


def test_the_callers_own_mistakes_stay_theirs():
    with pytest.raises(TypeError, match="output"):
        qdqsel.lower(SOFTSIGN)
    with pytest.raises(ZeroDivisionError):
        qdqsel.audit(SOFTSIGN, data=({"x": 1 / n} for n in [0]))
    with pytest.raises(qdqsel.QdqselError, match="is a dict"):
        qdqsel.audit(SOFTSIGN, shape="x=2")


@pytest.mark.parametrize(
    ("inputs", "node", "cause"),
    [
        ("float[2,4] x, float[4,3] w, float[5] c", "Gemm(x, w, c)", "bias|input C"),
        ("float[2,4] x", "LpNormalization <axis = 2> (x)", "axis 2"),
        ("float[1,3,4,4] x, float[2,2,1,1] w", "Conv(x, w)", "does not fit|channel"),
        ("float[1,3,4,4] x, float[1,2,2,2] g", 'GridSample <mode = "best"> (x, g)', "'best'"),
        ("float[2,1,3] x, float[1,6,4] w, float[1,6,2] r", "GRU <hidden_size = 2> (x, w, r)", "do not fit"),
        ("float[2,4] x, float[3] k", "PRelu(x, k)", "does not fit"),
    ],
)
@pytest.mark.parametrize("opset", [21, onnx.defs.onnx_opset_version()])
def test_an_invalid_node_is_named_as_it_comes_in(inputs, node, cause, opset):
    model = parse(f"g ({inputs}) => (float[?] y) {{ [bad] y = {node} }}", opset)
    with pytest.raises(qdqsel.QdqselError, match=f"'bad' is invalid.*({cause})"):
        qdqsel.audit(model, static=True)


def test_python_gets_keywords_and_the_command_line_flags(tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=r"^`max_trips` must be"):
        qdqsel.lower(FLOAT_MODEL, tmp_path / "o.onnx", max_trips=0)
    assert "--max-trips must be" in cli("lower", FLOAT_MODEL, "-o", tmp_path / "o.onnx", "--max-trips", "0").stderr
    with pytest.raises(qdqsel.QdqselError, match="models--a--b"):
        qdqsel.audit("models--a--b.onnx")


def test_a_result_has_named_fields_and_reads_as_a_dict(tmp_path):
    result = qdqsel.lower(FLOAT_MODEL, tmp_path / "o.onnx", verify=False).result
    assert (result.verified, result["verified"], result.partitions, "partitions" in result) == (
        False,
        False,
        None,
        False,
    )
    assert json.loads(json.dumps(result))["path"] == result.path
    with pytest.raises(AttributeError):
        result.partition  # noqa: B018
