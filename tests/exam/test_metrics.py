"""Judging by the user's own metric, and by the two that need no labels."""

from __future__ import annotations

import itertools
import json
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, cli, plain_session, real

import qdqsel
from qdqsel.exam.boxes import same_boxes
from qdqsel.sweeps.small_models import Fixed, from_text

SIZES = np.float32([60, *[1] * 7])  # in u8, all features but the first get only a few steps


def classifier(d):
    given = {"x": d(50, 8), "k": Fixed(1 / SIZES), "w": d.weight(8, 5)}
    return from_text("n = Mul(x, k)  y = MatMul(n, w)", given).model, [{"x": d(50, 8) * SIZES} for _ in range(20)]


def top1(model, path, feeds):
    tops = [[plain_session(each).run(None, feed)[0].argmax(-1) for feed in feeds] for each in (model, path)]
    return np.mean(np.equal(*tops))


@pytest.mark.parametrize(("drop", "promotes"), [(0.01, True), (0.5, False)])
def test_a_metric_says_when_to_stop_and_replaces_the_floor(d, tmp_path, drop, promotes):
    model, feeds = classifier(d)
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, activations="u8", metric="top1", max_drop=drop)
    metric = report.result.metric
    assert (bool(report.promotions), report.result.snr_db > 20) == (promotes, promotes)
    assert (metric["before"], metric["measured_on"]) == (1, "4 held-out samples, on the CPU")
    assert metric["after"] == pytest.approx(top1(model, tmp_path / "o.onnx", feeds[2::5]), abs=0.011)


def test_the_users_function_scores_every_candidate(d, tmp_path):
    (model, feeds), calls = classifier(d), []
    labels = [plain_session(model).run(None, feed)[0].argmax(-1) for feed in feeds]

    def accuracy(run):
        calls.append(np.mean([run(feed)[0].argmax(-1) == each for feed, each in zip(feeds, labels)]))
        return calls[-1]

    report = qdqsel.optimize(model, tmp_path / "o.onnx", data=feeds, metric=accuracy, max_drop=0.02)
    assert report.result.metric == {
        "name": "accuracy",
        "before": 1,
        "after": calls[-1],
        "measured_on": "your function's own data, on the CPU",
        "calls": len(calls),
    }
    assert min(calls) < 0.98 <= top1(model, tmp_path / "o.onnx", feeds)
    assert "where your model scores 1" in " ".join(str(report).split())


def test_a_metric_out_of_reach_writes_nothing(d, tmp_path):
    (model, feeds), scores = classifier(d), itertools.chain([1], itertools.repeat(0))
    with pytest.raises(qdqsel.GateError, match="out of reach: it still drops from 1 to 0"):
        qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, metric=lambda _: next(scores))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rows", "flipped", "outcome"), [(10, 0, "passes"), (10, 1, "warns"), (200, 20, "fails")])
def test_a_miss_that_chance_explains_only_warns(tmp_path, rows, flipped, outcome):
    def model(bias):
        return from_text("y = Add(x, k)", {"x": x, "k": real(bias)}).model

    x = np.tile(np.float32([1, 0]), (rows, 1))
    onnx.save(model(np.outer(np.arange(rows) < flipped, [0, 2])), tmp_path / "r.onnx")
    with pytest.raises(qdqsel.GateError, match=r"top1 drops from 1 to 0\.9,") if outcome == "fails" else nullcontext():
        warnings = qdqsel.compare(model(0), tmp_path / "r.onnx", data=[{"x": x}], metric="top1").warnings
        assert ["may be chance" in each for each in warnings] == [True] * (outcome == "warns")


def test_a_metric_does_not_hide_what_the_htp_ruins(d, tmp_path):
    onnx.save(from_text("s = Mul(x, x)  y = Sqrt(s)", {"x": d()}).model, tmp_path / "m.onnx")
    with pytest.raises(qdqsel.GateError, match="where the metric was measured"):
        qdqsel.compare(tmp_path / "m.onnx", tmp_path / "m.onnx", data=[{"x": 900 * d()}], metric=lambda _: 1)


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("import helper\ndef f(run):\n    print('chatter')\n    return helper.ONE", 0, ""),
        ("def f(run):\n    return 1 / 0", 2, "Your metric raised ZeroDivisionError in line 2 of m.py"),
        ("def f(run:", 2, "Your metric raised SyntaxError"),
        ("def g(run): ...", 2, "has no function 'f'"),
        ("def f(run): ...", 2, "returned None"),
        ("def f(run):\n    run({})", 2, "without 'frames'"),
    ],
)
def test_a_metric_in_a_file(tmp_path, text, status, message):
    (tmp_path / "m.py").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "helper.py").write_text("ONE = 1")
    done = cli(
        "compare",
        FLOAT_MODEL,
        QDQ_MODEL,
        "--data",
        SAMPLES,
        "--metric",
        f"{tmp_path / 'm.py'}:f",
        "--json",
        "--min-snr",
        "-99",
        "--gate-samples",
        1,
    )
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr
    assert status or json.loads(done.stdout)["result"]["metric"]["after"] == 1


def test_a_functions_own_exception_reaches_its_caller(d, tmp_path):
    model, feeds = classifier(d)
    with pytest.raises(KeyError, match="mine"):
        qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, metric=lambda _: {}["mine"], verify=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "top5"}, "Unknown metric"),
        ({"max_drop": 1}, "Add `metric`"),
        ({"metric": "top1", "max_drop": -1}, "own units"),
        ({"metric": "boxes"}, "finds no"),
    ],
)
def test_bad_metrics(d, tmp_path, options, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.quantize(
            from_text("y = Abs(x)", {"x": d(2, 3)}).model,
            tmp_path / "o",
            data=[{"x": d(2, 3)}],
            verify=False,
            **options,
        )


def detections(layout, moved=0, scores=(0.9, 0.8, 0.7), classes=(0, 0, 1)):
    """Three boxes, of which the second only repeats the first, among many empty ones."""
    corners = np.float32(
        [[10, 10, 50, 50], [12, 10, 52, 50], [100 + moved, 100, 140 + moved, 140], *[[200, 200, 204, 204]] * 30]
    )
    centres = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    best, labels = np.float32([*scores, *[0.01] * 30])[:, None], np.float32([*classes, *[2] * 30])[:, None]
    each = np.float32(labels == np.arange(3))
    return {
        "columns": [np.hstack([centres, best * each]).T[None]],
        "objectness": [np.hstack([centres, best, each])[None]],
        "rows": [np.hstack([corners, best, labels])[None]],
        "apart": [labels.T.astype(int), corners[None], best.T],
        "logits": [np.log(np.hstack([best * each + 1e-6, 1 - best]))[None], centres[None]],
    }[layout]


@pytest.mark.parametrize("layout", ["columns", "objectness", "rows", "apart", "logits"])
@pytest.mark.parametrize(
    ("change", "agree"),
    [
        ({"moved": 3, "scores": (0.8, 0.9, 0.22)}, [True, True]),
        ({"scores": (0.9, 0.8, 0.1)}, [True, False]),
        ({"moved": 30}, [True, False, False]),
        ({"classes": (0, 0, 2)}, [True, False, False]),
    ],
)
def test_boxes_in_each_layout(layout, change, agree):
    assert same_boxes(detections(layout), detections(layout, **change)).tolist() == agree
