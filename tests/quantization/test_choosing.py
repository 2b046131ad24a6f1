"""What the search decides. The loop is tested against a table of answers; the evaluator on the real backend."""

from __future__ import annotations

import json
import math
import subprocess
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, cli, needs_estimates, on_cpu

import qdqsel
from qdqsel.exam.standard import Standard
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.latency import Cost
from qdqsel.pipeline.opening import open_job
from qdqsel.quantization import constants
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.quantization.flattening import flatten
from qdqsel.quantization.goals import Goal
from qdqsel.quantization.plan import Unit
from qdqsel.quantization.race import Race
from qdqsel.quantization.ranking import noise_of_each, powers_of
from qdqsel.quantization.recipe import Calibrated, Promoted, Recipe, plain_recipes
from qdqsel.quantization.simulation import Simulation
from qdqsel.quantization.tuning import Accuracy, Tuning
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu_time import exiting_after
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.sweeps.small_models import Fixed, from_text
from qdqsel.verify import bench
from qdqsel.verify.outputs import Section
from qdqsel.verify.quality import Tally
from qdqsel.verify.references import in_fp16

GOAL = Goal(Section("y", "y"), 30, floor=5)
PROMOTION = Promoted(Unit("tensor", "t"), "u16", 0.5)


class Facts(NamedTuple):
    us: int
    on_cpu: float = 40  # decibels
    on_htp: float | None = 40  # None if a gate fails
    cpu_nodes: int = 0
    in_mode_3: float = 1.1  # times as long
    by_head: float = 1.1


def accuracy(decibels, place):
    return Accuracy([GOAL], [Tally(*np.array([[1, 10 ** (-decibels / 10), 1, 1, 0, 0]]).T)], place=place)


class Table:
    """Stands in for the evaluator, and notes what is asked of it."""

    def __init__(self, facts, work=0, has_own_target=True):
        self.facts, self.improver, self.proven, self.searched = facts, self, [], []
        self.search_work = lambda: work
        self.is_acceptable = lambda found: not has_own_target and found.meets_floors

    def accuracy(self, recipe):
        return accuracy(self.facts[recipe.name].on_cpu, "CPU")

    def cost(self, recipe, _proven=None):
        facts, estimate = self.facts[recipe.name], Future()
        time = facts.us * (facts.in_mode_3 if recipe.mode == "3" else 1) * (facts.by_head if recipe.by_head else 1)
        estimate.set_result(
            HtpRun(estimated_us=time, partitions=1, on_cpu=Counter(Relu=facts.cpu_nodes), on_device=True)
        )
        table = SimpleNamespace(estimate=lambda *_: estimate)
        return Cost(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10), find_target(), {}, table)

    def prove(self, recipe, learnt):
        self.proven.append(recipe.name)
        if (decibels := self.facts[recipe.name].on_htp) is None:
            raise qdqsel.GateError(f"{recipe.name} fails a gate")
        return None, accuracy(decibels, "emulator"), learnt

    def secured(self, recipe):
        return recipe

    def edited(self, recipe):
        return replace(recipe, edits=())

    def improved(self, recipe, found):
        if recipe.edits is None and found.place == "CPU":
            return replace(recipe, edits=())
        self.searched.append(recipe.name)
        return replace(recipe, promotions=(PROMOTION,)) if f"{recipe.name}, mixed" in self.facts else None

    def refusal(self, recipe, found, report, _raced):
        return qdqsel.GateError(f"{recipe.name} came nearest")


def race(fp16, u16, u8, u8_mixed=None, **form):
    table = Table({"fp16": fp16, "u16": u16, "u8": u8} | ({"u8, mixed": u8_mixed} if u8_mixed else {}), **form)
    winner = (contest := Race(plain_recipes(find_target()), table)).winner()
    return winner.recipe, {row["name"]: row["status"] for row in contest.rows(winner)}, table


def test_only_the_fastest_is_proven():
    recipe, statuses, table = race(Facts(900), Facts(500), Facts(400))
    assert (recipe.name, table.proven) == ("u8", ["u8"])
    assert statuses == {"fp16": "slower", "u16": "slower", "u8": "chosen"}


@pytest.mark.parametrize("on_htp", [29, None])
def test_fp16_that_fails_on_the_htp_gives_way_to_the_next(on_htp):
    recipe, statuses, table = race(Facts(100, on_htp=on_htp), Facts(500), Facts(600))
    assert (recipe.name, statuses["fp16"], table.proven) == ("u16", "refused on the HTP", ["fp16", "u16"])


def test_nodes_on_the_cpu_outrank_any_estimate():
    assert race(Facts(900), Facts(500, cpu_nodes=2), Facts(10, cpu_nodes=1))[0].name == "fp16"


@pytest.mark.parametrize(
    ("us", "decibels", "searched"),
    [(480, 25, False), (470, 25, True), (405, 15, False), (395, 15, True), (100, 10, False)],
)
def test_promotions_are_only_searched_for_a_candidate_that_can_win_clearly(us, decibels, searched):
    recipe, _, table = race(Facts(900), Facts(500), Facts(us, on_cpu=decibels), u8_mixed=Facts(490))
    assert (recipe.name, table.searched) == (("u8, mixed", ["u8"]) if searched else ("u16", []))


def test_a_candidate_that_promotions_have_made_slow_is_not_proven():
    recipe, statuses, table = race(Facts(900), Facts(500), Facts(300, on_cpu=15), u8_mixed=Facts(510))
    assert (recipe.name, table.proven) == ("u16", ["u16"])
    assert (statuses["u8"], statuses["u8, mixed"]) == ("under the target", "slower")


def test_what_the_htp_lacks_is_made_up_by_promotions():
    recipe, _, table = race(Facts(900), Facts(500), Facts(300, on_htp=28), u8_mixed=Facts(350))
    assert (recipe.name, table.proven) == ("u8, mixed", ["u8", "u8, mixed"])


def test_a_candidate_that_only_wins_in_the_other_mode_is_found():
    recipe = race(Facts(900), Facts(500), Facts(560, in_mode_3=0.85))[0]
    assert (recipe.name, recipe.mode, recipe.by_head) == ("u8", "3", False)


def test_attention_is_split_where_that_is_faster():
    assert race(Facts(900), Facts(500, by_head=0.9), Facts(800))[0].by_head


def test_heads_and_modes_are_not_tried_where_compiling_takes_long(monkeypatch):
    monkeypatch.setattr(constants, "LONG_COMPILING", 0)
    winner = race(Facts(900), Facts(500, by_head=0.9, in_mode_3=0.9), Facts(800))[0]
    assert (winner.name, winner.by_head, winner.mode) == ("u16", False, "0")


def test_with_no_winner_the_nearest_is_named():
    with pytest.raises(qdqsel.GateError, match="u16 came nearest"):
        race(Facts(900, on_cpu=20), Facts(500, on_cpu=25), Facts(300, on_cpu=10))


@pytest.mark.parametrize(("work", "searched"), [(50, ["u8"]), (250, [])])
def test_a_long_search_must_promise_more(work, searched):
    assert race(Facts(900), Facts(500), Facts(300, on_cpu=25), u8_mixed=Facts(350), work=work)[2].searched == searched


@pytest.mark.parametrize(("work", "proven"), [(50, ["u8, mixed"]), (100, ["u16", "u8, mixed"])])
def test_a_result_is_secured_before_a_long_search(work, proven):
    recipe, _, table = race(Facts(900), Facts(500), Facts(200, on_cpu=25), u8_mixed=Facts(250), work=work)
    assert (recipe.name, table.proven) == ("u8, mixed", proven)


def test_an_interrupt_gives_the_best_that_is_proven(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Table, "improved", interrupt)
    assert race(Facts(900), Facts(500), Facts(200, on_cpu=25), work=100)[0].name == "u16"
    with pytest.raises(KeyboardInterrupt):
        race(Facts(900), Facts(500), Facts(200, on_cpu=25))


def test_without_a_target_of_the_users_the_most_accurate_is_taken():
    short = Facts(900, on_cpu=29, on_htp=None), Facts(500, on_cpu=28, on_htp=28), Facts(300, on_cpu=10)
    recipe, statuses, table = race(*short, has_own_target=False)
    assert (recipe.name, statuses["u16"], table.proven) == ("u16", "chosen", ["fp16", "u16"])
    with pytest.raises(qdqsel.GateError, match="came nearest"):
        race(*[Facts(500, on_cpu=4)] * 3, has_own_target=False)


def test_integers_must_win_by_the_time_on_a_chip():
    """DenseNet-like figures: a quarter less in the estimate is no gain on silicon."""

    def cost(model, time):
        (estimate := Future()).set_result(HtpRun(estimated_us=time, partitions=1))
        return Cost(ir.load(model), find_target(), {}, SimpleNamespace(estimate=lambda *_: estimate)).rank

    assert cost(QDQ_MODEL, 1000) < cost(FLOAT_MODEL, 2200) < cost(QDQ_MODEL, 1700)


def test_one_start_is_never_costed():
    table = Table({"u8": Facts(1, on_cpu=10), "u8, mixed": Facts(2)}, work=100)
    table.cost = None
    assert Race([Recipe("u8")], table).winner().recipe.name == "u8, mixed"


def wide_logs(d):
    """Only floats follow these samples, and only to about 60 dB."""
    feeds = [{"x": np.exp(d(4, 64, low=-9, high=9))} for _ in range(6)]
    return from_text("y = Log(x)", feeds[0]).model, feeds


def test_a_chip_without_floats_is_offered_none(d, tmp_path):
    model, feeds = wide_logs(d)
    report = qdqsel.optimize(FLOAT_MODEL, tmp_path / "o.onnx", data=SAMPLES, arch="v68")
    assert "fp16" not in {row["name"] for row in report.result.candidates}
    with pytest.raises(qdqsel.GateError, match="out of reach"):
        qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds, target_snr=40, arch="v68", verify=False)
    assert qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds, target_snr=40, verify=False).promotions


def test_fp16_is_judged_by_what_the_htp_gave(d):
    model, feeds = from_text("y = Neg(x)", {"x": d()}).model, [{"x": d()} for _ in range(5)]
    with Backend() as backend:
        evaluator = Evaluator(open_job(model, {"data": feeds}), Standard(target=90), backend)
        proof = evaluator.prove(Recipe(None))
    x = np.array([feed["x"] for feed in feeds])
    assert proof.accuracy.snr_db == pytest.approx(
        20 * np.log10(np.linalg.norm(x) / np.linalg.norm(x - np.float16(x))), abs=1
    )
    assert (proof.accuracy.place, proof.accuracy.missing > 0) == ("emulator", True)


@needs_estimates
def test_only_an_output_with_a_target_needs_it_to_be_spared_a_search_for_faults(d):
    model, feeds = from_text("y = Add(x, x)  z = Mul(x, x)", {"x": d(4, 8)}, ["y", "z"])
    tuning = Tuning(
        job := open_job(model, {"data": feeds}), job.prepared, Standard(target=45, targeted=["y"]), "minmax"
    )
    floats = tuning.for_gates(tuning.measure(job.prepared, calibrated=False))
    assert [floats.is_enough(*each) for each in (("y", 44), ("y", 46), ("z", 29), ("z", 31))] == [False, True] * 2


def test_the_evaluators_answers_do_not_depend_on_the_order_of_the_questions():
    def answers(*recipes):
        with Backend() as backend:
            evaluator = Evaluator(open_job(FLOAT_MODEL, {"data": SAMPLES, "gate_samples": 2}), Standard(), backend)
            proofs = {recipe: evaluator.prove(recipe) for recipe in recipes}
            return {
                each: (proofs[each].accuracy.snr_db, proofs[each].learnt, evaluator.cost(each).rank) for each in recipes
            }

    plain, edited = Recipe("u8"), Recipe("u8", edits=("bias correction",))
    assert answers(plain, edited) == answers(edited, plain)


@pytest.mark.parametrize("largest", [60_001, 70_001])
def test_fp16_on_the_cpu_rounds_each_weight_and_overflows_none(largest):
    weight = np.float32([1.0003, 2049, largest])
    model, feeds = from_text("y = Mul(x, w)", {"x": np.ones(3, np.float32), "w": Fixed(weight)})
    (answer,) = on_cpu(in_fp16(ir.from_proto(model)), feeds)
    assert answer["y"].tolist() == [1, 2048, {60_001: 60_000, 70_001: 70_001}[largest]]


def test_few_runs_find_the_loud_sources_among_many():
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((200, 3000)) * rng.lognormal(0, 1, (200, 1))
    signs, powers = rng.choice([-1.0, 1.0], (30, 200)), np.square(sources).sum(1)
    found = powers_of(signs, signs @ sources + 5 * rng.standard_normal((30, 3000)))
    assert powers[np.argsort(-found)[:20]].sum() > 0.95 * np.sort(powers)[-20:].sum()


def test_a_unit_that_is_amplified_only_while_it_is_small_does_not_drown_the_others():
    sources = np.random.default_rng(0).standard_normal((100, 3000)) * np.geomspace(0.01, 1, 100)[:, None]

    def errors(dials):  # the first saturates, as behind a norm over silence
        return sum(sources[n] * (np.clip(1e4 * dial, -100, 100) if n == 0 else dial) for n, dial in dials.items())

    simulation = SimpleNamespace(work=math.inf, errors=errors, noise=lambda dials: np.square(errors(dials)).sum())
    found = noise_of_each(simulation, dict.fromkeys(range(100), 1))
    alone = np.array([simulation.noise({n: 1}) for n in range(100)])
    assert found[0] == pytest.approx(alone[0])
    assert alone[sorted(found, key=found.get)[-10:]].sum() > 0.9 * np.sort(alone)[-10:].sum()


def test_the_ranking_of_a_deep_model_agrees_with_a_run_for_each_unit(d):
    given = {"h0": d(1024, 32), **{f"w{n}": d.weight(32, 32, reach=0.35) for n in range(16)}}
    given["w9"].value[0] *= 20  # which costs its other rows their steps
    text = " ".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(m{n})" for n in range(16))
    model, feeds = from_text(text, given, ["h16"])
    job = open_job(model, {"data": feeds})
    plan = Calibrated(job, flatten(job, verify=False), "minmax", on_cpu(model, feeds), None).plan(Recipe("u8"))
    simulation = Simulation(plan, feeds, {}, [Goal(Section("h16", "h16"), 30)])
    with simulation.running():
        alone, simulation.work = {unit: simulation.noise({unit: 1}) for unit in simulation.units}, math.inf
        found = noise_of_each(simulation, dict.fromkeys(alone, 1))
    ours, best = (sum(alone[unit] for unit in sorted(each, key=each.get)[-6:]) for each in (found, alone))
    assert (found != alone, ours > 0.9 * best) == (True, True)


def test_a_slow_machine_writes_the_same_model(monkeypatch, tmp_path):
    def written(name):
        report = qdqsel.quantize(FLOAT_MODEL, tmp_path / name, data=SAMPLES, activations="u8", target_snr=38)
        return (tmp_path / name).read_bytes(), report.gates, report.warnings

    usual, clock = written("a.onnx"), time.monotonic
    monkeypatch.setattr(bench, "time", SimpleNamespace(monotonic=lambda: 1e4 * clock()))
    assert written("b.onnx") == usual


@needs_estimates
def test_optimize_starts_one_backend_and_compiles_nothing_twice(monkeypatch, tmp_path):
    started, jobs, ran, start, run = [], [], [], subprocess.Popen, Backend.run

    def noted(backend, folder, *rest):
        job = json.loads((folder / "job.json").read_text("utf-8"))
        (jobs if job["estimate"] else ran).append(job["key"])
        return run(backend, folder, *rest)

    monkeypatch.setattr(subprocess, "Popen", lambda *given, **more: started.append(given) or start(*given, **more))
    monkeypatch.setattr(Backend, "run", noted)
    qdqsel.optimize(FLOAT_MODEL, tmp_path / "o.onnx", data=SAMPLES)
    assert (len(started), len(jobs)) == (1, len(set(jobs)))
    assert ran[-1] == ran[-2]  # the exam finds the gates' session


def test_verbose_says_what_was_tried(tmp_path):
    words = ("quantize", FLOAT_MODEL, "-o", tmp_path / "o.onnx", "--data", SAMPLES, "--no-verify")
    assert ["dB to spare" in cli(*words, *more).stderr for more in ([], ["-v"])] == [False, True]


def test_a_narrow_miss_in_the_exam_starts_a_second_search(d, tmp_path):
    """The exam's samples are quieter than calibration's, and so have less SNR in the same encodings."""
    model, _ = from_text("t = Mul(x, w)  y = Add(t, x)", {"x": d(64, 64), "w": d.weight(64)})
    usual, quiet = ([{"x": size * d(64, 64)} for _ in range(6)] for size in (1, 0.25))
    options = {"data": usual, "validation": quiet, "activations": "u8", "verify": False}
    worst = qdqsel.quantize(model, tmp_path / "a.onnx", **options).result.accuracy[0]["worst_snr_db"]
    with pytest.raises(qdqsel.GateError, match="The exam failed"):
        qdqsel.quantize(model, tmp_path / "b.onnx", min_snr=worst + 7, **options)
    report = qdqsel.quantize(model, tmp_path / "c.onnx", min_snr=worst + 2.9, **options)
    assert "the search ran again" in report.warnings[-1]
    assert report.result.accuracy[0]["worst_snr_db"] >= worst + 2.9


def test_a_second_search_aims_above_what_the_first_had_to_spare(d, tmp_path):
    """Tuning shows 10 dB more than the exam, so a goal that was raised by the miss alone would be met already."""
    model, _ = from_text("t = Mul(x, w)  y = Add(t, x)", {"x": d(64, 64), "w": d.weight(64)})
    usual, quiet = ([{"x": size * d(64, 64)} for _ in range(6)] for size in (1, 0.3))
    options = {"data": usual, "validation": quiet, "activations": "u8", "verify": False}
    worst = qdqsel.quantize(model, tmp_path / "a.onnx", **options).result.accuracy[0]["worst_snr_db"]
    report = qdqsel.quantize(model, tmp_path / "b.onnx", min_snr=worst + 1, **options)
    assert report.result.accuracy[0]["worst_snr_db"] >= worst + 1


@needs_estimates
def test_the_compiler_is_stopped_by_its_cpu_time_and_not_by_the_clock(d):
    text = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(300))
    model = ir.from_proto(from_text(text, {"h0": d(256, 256), "w": d.weight(256, 256)}, ["h300"]).model)
    with Backend() as backend:
        assert backend.estimate(model, find_target(), {}, 0.001).result().failure == "the compiler does not finish"
    with exiting_after(0.2):
        time.sleep(0.6)
