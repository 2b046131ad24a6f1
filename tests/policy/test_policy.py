from dataclasses import replace

import numpy as np
import pytest
from support import lowered, parse, plan_of, typed

import qdqsel
from qdqsel import QdqselError
from qdqsel.graph.encodings import I16, U16
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.opening import open_job
from qdqsel.policy import tolerances
from qdqsel.policy.rule import Rule
from qdqsel.policy.tolerances import Key
from qdqsel.selectors import select
from qdqsel.sweeps.cases import Draw, recurrent
from qdqsel.sweeps.small_models import single_op, with_qdq

TABLE = 'version = 1\n\n[GRU.rewritten.u8]\nv73 = { bound = "2%", source = "measured" }\n'


@pytest.fixture(scope="module")
def gru():
    return typed(recurrent("GRU", Draw(0, 1), linear_before_reset=1), "u8").model


def test_a_table_changes_the_decision(gru, tmp_path):
    (tmp_path / "t.toml").write_text(TABLE)
    assert plan_of(gru, "GRU").plan == "rewritten"
    row = plan_of(gru, "GRU", tolerances=tmp_path / "t.toml")
    assert row.plan == "degraded"
    assert any("2% (measured)" in reason.message for reason in row.reasons)
    assert plan_of(gru, "GRU", tolerances=tmp_path / "t.toml", tolerance="2%").plan == "rewritten"


def test_with_no_path_inside_the_tolerance_the_group_goes_to_the_cpu(gru):
    assert plan_of(gru, "GRU", tolerance="0.01%").plan == "cpu"


def test_a_chip_without_fp16_has_no_degraded_path(gru):
    assert plan_of(gru, "GRU", arch="v68", policy="float").plan == "cpu"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TABLE.encode(),
        TABLE.replace("\n", "\r\n\r\n").encode(),
        TABLE.upper().encode(),
        TABLE.lower().encode(),
        TABLE.replace('"2%"', "0.02").encode(),
        TABLE.replace('"2%"', "2%").encode(),
        TABLE.replace('"2%"', '"2,0 %"').encode(),
    ],
)
def test_a_table_as_people_save_it(saved, tmp_path):
    (tmp_path / "t.toml").write_bytes(saved)
    assert tolerances.load(tmp_path / "t.toml")[Key("GRU", "rewritten", "u8", "v73")][:2] == (0.02, "measured")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 1", "= 2", "version 2"),
        ("v73", "v37", "'v37'"),
        ('"2%"', "2", "like 0.4%"),
        ("GRU", "GUR", "'GUR'"),
        ("]", "", "TOML"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(old, new, message, tmp_path):
    (tmp_path / "t.toml").write_text(TABLE.replace(old, new))
    with pytest.raises(QdqselError, match=message):
        tolerances.load(tmp_path / "t.toml")


def test_the_shipped_table_round_trips_and_covers_three_targets(tmp_path):
    table = tolerances.shipped()
    (tmp_path / "t.toml").write_text(tolerances.dumps(table), "utf-8")
    assert tolerances.load(tmp_path / "t.toml") == table
    assert all(key._replace(arch=arch) in table for key in table for arch in ("v73", "v81", "emulator"))


def test_chips_are_found_by_any_name():
    assert {find_target(soc=name).soc_model for name in ("X Elite", "snapdragon-x-elite", "SC8380XP", 60)} == {60}
    with pytest.raises(QdqselError, match="is v73, not v81"):
        find_target("v81", "X Elite")


def test_a_rule_sees_the_chip_and_the_providers_version():
    (group,) = map(select, open_job(parse("g (float[2] x) => (float[2] y) { y = Abs(x) }"), {}).prepared.graph)
    rule, chip = (
        Rule("Abs", "miscomputed", on=lambda chip: chip.arch == "v73" and chip.provider < (2, 8)),
        find_target(),
    )
    targets = (replace(chip, provider=(2, 7)), replace(chip, provider=(2, 8)), find_target("v81"))
    assert [bool(rule.match(group, target)) for target in targets] == [True, False, False]


def test_16_bit_weights_are_narrowed_only_for_a_chip_that_lacks_them(d):
    model = with_qdq(single_op("MatMul", d(), d.weight(8, 4)), U16, I16).model
    types = {
        arch: {v.dtype.name for v in lowered(model, arch=arch).model.graph.initializers.values()}
        for arch in ("v69", "v73")
    }
    assert ("INT16" in types["v69"], "INT16" in types["v73"]) == (False, True)


def test_windows_that_auto_pad_completes_are_not_partial(d):
    pool = single_op("AveragePool", d(1, 32, 5), kernel_shape=[2], strides=[2], ceil_mode=1, auto_pad="SAME_UPPER")
    assert plan_of(pool.model, "AveragePool").plan == "native"


def test_policy_float_degrades_what_would_be_rewritten(d):
    model = typed(single_op("Softsign", d()), "u16").model
    assert [plan_of(model, "Softsign", policy=each).plan for each in ("auto", "float")] == ["rewritten", "degraded"]


def test_the_gru_kernel_is_not_given_a_state_beyond_its_range(d):
    inputs = (d(3, 1, 4), d.weight(1, 6, 4), d.weight(1, 6, 2), d.weight(1, 12), None, np.float32([[[-2, 2]]]))
    gru = single_op("GRU", *inputs, outputs=[True, True], hidden_size=2, linear_before_reset=1)
    assert plan_of(typed(gru, "u8").model, "GRU", policy="conservative").plan == "degraded"


def test_a_table_that_is_not_utf_8_is_refused_with_the_cause(tmp_path):
    (tmp_path / "t.toml").write_text(TABLE, "utf-16")
    with pytest.raises(qdqsel.QdqselError, match="Save it as UTF-8"):
        tolerances.load(tmp_path / "t.toml")
