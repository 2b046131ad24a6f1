"""--cache-length. The reference is ONNX Runtime on the decoder as it was, in the user's own loop."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from support import ROOT, cli, in_plain_runtime, on_cpu, on_htp, parse, plain_session

import qdqsel
from qdqsel.adapters import stepping
from qdqsel.adapters.merged import without_what_is_only_measured
from qdqsel.exam.standard import Standard
from qdqsel.pipeline.opening import load_model, open_job
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.ports import PortAdapter
from qdqsel.runtime.wrapping import ADAPTER
from qdqsel.sweeps.cases import Draw

d = Draw(0, 1)
WEIGHTS = {
    **{name: d(8, 8) / 3 for name in ("wq", "wk", "wv")},
    "words": d(20, 8),
    "places": d(12, 8),
    "head": d(8, 20),
    "relative": d(32),
    "lowest": np.finfo("f").min,
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "nought": np.float32(0),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "last": np.int64([-1]),
    "far": np.int64([99]),
}
PORTS = """(int64[b, t] ids, int64[b, all] mask, float[b, p, 8] a, float[b, p, 8] c{more})
    => (float[b, t, 20] logits, float[b, n, 8] a_next, float[b, n, 8] c_next{also})"""
# No name says what is a cache. Positions, a relative bias and the causal mask all follow from the past's length.
STEP = """had = Shape <start = 1, end = 2> (a)  before = Squeeze(had)  has = Shape <start = 1> (ids)  count = Squeeze(has)
    total = Add(before, count)  own = Range(before, total, one)  every = Range(zero, total, one)
    {position}  word = Gather(words, ids)  x = Add(word, place)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  a_next = Concat <axis = 1> (a, k)  c_next = Concat <axis = -2> (c, v)
    keys = Transpose <perm = [0, 2, 1]> (a_next)  s = MatMul(q, keys)
    rows = Unsqueeze(own, second)  age = Sub(rows, every)  bias = Gather(relative, age)  biased = Add(s, bias)
    {visible}  causal = Where(earlier, nought, lowest)  seen = Add(biased, causal)
    flags = Cast <to = 9> (mask)  wide = Unsqueeze(flags, second)  shown = Where(wide, seen, lowest)
    {mix}  logits = MatMul(mixed, head)"""
USUAL = {
    "position": "place = Gather(places, own)",
    "visible": "earlier = GreaterOrEqual(age, zero)",
    "mix": "shares = Softmax(shown)  mixed = MatMul(shares, c_next)",
}
FORMS = {
    "plain": {},
    "a window": {"visible": "past = GreaterOrEqual(age, zero)  near = Less(age, three)  earlier = And(past, near)"},
    "positions from the mask": {
        "position": "sums = CumSum(mask, one)  at = Slice(sums, had, far, second)  place = Gather(places, at)"
    },
}
CROSSING = """shares = Softmax(shown)  m = MatMul(shares, c_next)  other = Transpose <perm = [0, 2, 1]> (heard)  r = MatMul(m, other)
    on = Cast <to = 9> (source_mask)  ons = Unsqueeze(on, second)  kept = Where(ons, r, lowest)  u = Softmax(kept)
    w = MatMul(u, heard)  mixed = Add(m, w)"""


def built(text, also=""):
    model = parse(text)
    used = (name for name in WEIGHTS if re.search(rf"\b{name}\b", text + also))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(WEIGHTS[name]), name) for name in used)
    return model


def decoder(**changes):
    return built(f"g {PORTS.format(more='', also='')} {{ {STEP.format(**USUAL | changes)} }}")


def merged():
    """The first step makes `heard` of the source, and later ones give an empty tensor in its place."""
    more = ", bool[1] warm, float[b, s, 8] source, int64[b, s] source_mask, float[b, s, 8] heard"
    step, model = (
        STEP.format(**USUAL | {"mix": CROSSING}),
        built(f"g {PORTS.format(more=more, also=', float[b, s, 8] made')} {{ }}", STEP + CROSSING + " first places"),
    )
    branches = {
        "then_branch": f"{step}  made = Constant <value = float[0, 1, 8] {{}}> ()",
        "else_branch": "made = MatMul(source, wv)  a0 = Slice(a, first, first, second)  "
        + step.replace("heard", "made")
        .replace("(a)", "(a0)")
        .replace("(a, k)", "(a0, k)")
        .replace("(c, v)", "(a0, v)"),
    }
    graphs = {
        name: onnx.parser.parse_graph(f"b () => (logits, a_next, c_next, made) {{ {text} }}")
        for name, text in branches.items()
    }
    for tag, graph in graphs.items():
        own = {name for node in graph.node for name in node.output}
        for names in (each for node in graph.node for each in (node.input, node.output)):
            names[:] = [f"{tag}/{name}" if name in own else name for name in names]
        for value in graph.output:
            value.name = f"{tag}/{value.name}"
    model.graph.node.append(helper.make_node("If", ["warm"], ["logits", "a_next", "c_next", "made"], **graphs))
    return model


def decode(session, prompt=1, steps=4, source=None):
    """The usual loop. Yields each feed and its answer."""
    past, rng = dict.fromkeys("ac", np.zeros((1, 0, 8), "f")), np.random.default_rng(prompt + steps)
    if source:
        past |= {"source": np.float32(rng.normal(size=(1, source, 8))), "source_mask": np.ones((1, source), np.int64)}
        past["heard"] = np.zeros((1, 0, 8), "f")
    for step in range(steps):
        ids = rng.integers(20, size=(1, 1 if step else prompt))
        feed = past | {"ids": ids, "mask": np.ones((1, past["a"].shape[1] + ids.size), np.int64)}
        feed |= {"warm": np.array([step > 0])} if source else {}
        answer = session.run(None, feed)
        yield feed, answer
        past = past | dict(zip(["a", "c", "heard"][: 2 if step else 3], answer[1:]))


def recorded(model, *runs):
    return [
        feed
        for run in runs or ({"steps": 3}, {"steps": 5, "prompt": 2}, {"steps": 6})
        for feed, _ in decode(plain_session(model), **run)
    ]


def assert_decodes_alike(model, result, least_db=35, **run):
    session = result if isinstance(result, ort.InferenceSession) else qdqsel.InferenceSession(result)
    ours, theirs = ([answer for _, answer in decode(each, **run)] for each in (session, plain_session(model)))
    for got, right in (pair for step in zip(ours, theirs, strict=True) for pair in zip(*step, strict=True)):
        assert got.shape == right.shape
        assert not right.size or snr_db(right, got) > least_db


@pytest.mark.parametrize("form", FORMS)
def test_the_users_loop_runs_to_the_last_slot(form, tmp_path):
    model = decoder(**FORMS[form])
    report = qdqsel.lower(model, tmp_path / "o", cache_length=8, data=recorded(model, {"steps": 3}))
    assert (report.result.partitions, report.result.cpu_nodes) == (1, 0)
    assert_decodes_alike(model, tmp_path / "o", prompt=3, steps=7)
    with pytest.raises(qdqsel.QdqselError, match="too long: the cache has 8 slots"):
        list(decode(qdqsel.InferenceSession(tmp_path / "o"), prompt=3, steps=8))


@pytest.mark.parametrize("command", ["lower", "compile"])
def test_samples_are_not_needed(command, tmp_path):
    assert "seeded step" in getattr(qdqsel, command)(decoder(), tmp_path / "o", cache_length=6).result.measured_on
    assert_decodes_alike(decoder(), tmp_path / "o")


def test_an_app_keeps_the_cache_in_integers_and_writes_one_slot_a_step(tmp_path):
    model = decoder()
    ports = qdqsel.quantize(model, tmp_path / "o", cache_length=10, data=recorded(model), io="integer").result.io
    manifest = json.loads((tmp_path / "o" / "cache.json").read_text("utf-8"))
    assert [ports[each["input"]] for each in manifest["entries"]] == [
        ports[each["output"]] for each in manifest["entries"]
    ]
    cache = {name: np.full((1, 10, 8), 60_000, np.uint16) for name in "ac"}  # empty slots may hold anything
    for position, (feed, (right, *_)) in enumerate(decode(plain_session(model), steps=10)):
        given = cache | {
            "ids": feed["ids"],
            "mask": np.ones((1, 11), np.int64),
            manifest["position"]: np.int32([position]),
        }
        (answer,) = on_htp(tmp_path / "o" / "step.onnx", [given]).outputs
        for each in manifest["entries"]:
            cache[each["input"]][:, position] = answer[each["output"]][:, 0]
        assert snr_db(right, (answer["logits"] - float(ports["logits"]["zero_point"])) * ports["logits"]["scale"]) > 25
    assert_decodes_alike(model, tmp_path / "o", 25)


def test_a_merged_decoder_with_buckets_for_its_source(tmp_path):
    model = merged()
    data = recorded(model, *({"steps": 4, "source": size} for size in (3, 5, 8)))
    qdqsel.optimize(model, tmp_path / "o", cache_length=6, data=data, bucket={"source_mask:1": [4, 8]}, target_snr=30)
    for size in (2, 7):
        assert_decodes_alike(model, tmp_path / "o", 22, prompt=2, source=size)
    session, partitions = in_plain_runtime(tmp_path / "o" / "model.onnx")
    assert_decodes_alike(model, session, 22, source=5)
    assert partitions == 1
    assert qdqsel.compare(model, tmp_path / "o", data=data, metric="top1", max_drop=0.2).result.metric["after"] > 0.8


def test_a_metric_holds_its_own_loop(tmp_path):
    model = decoder()

    def agreement(run):
        pairs = zip(
            decode(SimpleNamespace(run=lambda _, feed: run(feed)), steps=8), decode(plain_session(model), steps=8)
        )
        return np.mean([got[0].argmax() == right[0].argmax() for (_, got), (_, right) in pairs])

    found = qdqsel.quantize(model, tmp_path / "o", cache_length=8, data=recorded(model), metric=agreement).result.metric
    assert (found["before"], found["after"]) == (1, 1)


def test_the_exam_feeds_the_result_its_own_cache(tmp_path):
    """An entry that is 8% too small hardly shows in a step whose past is the original's."""
    model, spoiled = decoder(), decoder()
    next(node for node in spoiled.graph.node if node.output == ["v"]).input[1] = "smaller"
    spoiled.graph.initializer.append(numpy_helper.from_array(0.92 * WEIGHTS["wv"], "smaller"))
    data, logits = recorded(model, {"steps": 2})[1:], []
    for each in (model, spoiled):
        qdqsel.lower(each, tmp_path / "o", cache_length=10)
        logits.append(qdqsel.compare(model, tmp_path / "o", data=data, min_snr=0).result.accuracy[0])
    assert logits[0]["worst_snr_db"] > 40
    assert logits[1]["median_snr_db"] < 25  # with the original's past, a late step would have over 30


@pytest.mark.parametrize("command", ["lower", "compile"])
def test_the_drop_in_file_takes_the_users_loop(command, tmp_path):
    getattr(qdqsel, command)(decoder(), tmp_path / "o", cache_length=5)
    session, partitions = in_plain_runtime(tmp_path / "o" / "model.onnx")
    assert partitions == 1
    assert_decodes_alike(decoder(), session, steps=6)
    for run, said in (({"steps": 7}, "the cache has 5 slots"), ({"prompt": 2}, "one token at a time")):
        with pytest.raises(Exception, match=said):
            list(decode(session, **run))


def test_a_decoders_folder_is_audited_and_compiled(tmp_path):
    folder = ROOT / "tests" / "stored" / "cache-1"
    assert qdqsel.audit(folder, data=recorded(decoder(), {"steps": 3})).summary["stock"]["cpu"] == 0
    assert qdqsel.compile(folder, tmp_path / "o").result.verified
    assert_decodes_alike(decoder(), in_plain_runtime(tmp_path / "o" / "model.onnx")[0])


def test_a_form_that_sees_the_empty_slots_is_refused_by_name(tmp_path):
    mean = "shares = Softmax(shown)  m = MatMul(shares, c_next)  [pool] all = ReduceMean(c_next, second)  mixed = Add(m, all)"
    with pytest.raises(qdqsel.GateError, match="ReduceMean 'pool' works across the cache's slots"):
        qdqsel.lower(decoder(mix=mean), tmp_path / "o", cache_length=8)
    assert not (tmp_path / "o").exists()


def test_the_gate_sees_a_step_that_does_not_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "probe", lambda *given, probe=stepping.probe: probe(*given)._replace(growing={}))
    with pytest.raises(qdqsel.GateError, match="cannot be made static"):
        qdqsel.lower(decoder(mix="shares = Softmax(s)  mixed = MatMul(shares, c_next)"), tmp_path / "o", cache_length=8)


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (decoder(), {"cache_length": 12}, "does not run with a past of 12"),
        (decoder(), {"cache_length": 1}, "whole number from 2"),
        (decoder(), {"cache_length": 4, "state": {"a": "a_next"}}, "'a' is a cache that grows"),
        (decoder(), {"data": recorded(decoder())}, "a cache that grows"),
        (parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), {"cache_length": 4}, "The model has none"),
    ],
)
def test_what_cannot_work_is_named(model, options, said, tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=said):
        qdqsel.lower(model, tmp_path / "o", **options)


@pytest.mark.parametrize("model", [decoder(), merged()])
def test_the_audit_gives_the_flag(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    said = " ".join(cli("audit", tmp_path / "m.onnx", "--static").stdout.split())
    assert "this is a cache that grows" in said and "--cache-length N" in said


def test_a_stored_folder_of_version_1_opens_and_a_damaged_one_does_not(tmp_path):
    assert_decodes_alike(decoder(), ROOT / "tests" / "stored" / "cache-1")
    shutil.copytree(ROOT / "tests" / "stored" / "cache-1", tmp_path / "o")
    (tmp_path / "o" / "step.onnx").write_bytes(b"")
    with pytest.raises(qdqsel.QdqselError, match="truncated"):
        qdqsel.InferenceSession(tmp_path / "o")


def test_a_stored_merged_decoder_without_drop_in_files_opens():
    assert_decodes_alike(merged(), ROOT / "tests" / "stored" / "cache-1-merged", prompt=2, source=3)


def test_positions_that_are_an_input_count_up_in_the_steps_that_calibrate():
    ports, step = (
        PORTS.format(more=", int64[b, t] at", also=""),
        STEP.format(**USUAL | {"position": "place = Gather(places, at)"}),
    )
    data = [feed | {"at": np.int64([[feed["a"].shape[1]]])} for feed in recorded(decoder(), {"steps": 3})]
    job = open_job(built(f"g {ports} {{ {step} }}"), {"data": data, "cache_length": 9})
    assert {(feed["at"].item(), feed[job.contract.cache.position].item()) for feed in job.samples} == {
        (n, n) for n in range(10)
    }


def test_held_out_steps_calibrate_nothing():
    data = [feed | {"ids": np.int64([[7 * n % 20]])} for n, feed in enumerate(recorded(decoder(), {"steps": 10}))]
    job = open_job(decoder(), {"data": data, "cache_length": 11}, validation=None)
    held, used = ({feed["ids"].item() for feed in each} for each in (job.exam, [*job.samples, *job.tuning]))
    assert (len(held), held & used, len(used)) == (2, set(), 8)


def test_a_cache_behind_casts(tmp_path):
    joined = "a_next = Concat <axis = 1> (a, k)"
    halves = (
        "h = Cast <to = 10> (a)  kh = Cast <to = 10> (k)  j = Concat <axis = 1> (h, kh)  a_next = Cast <to = 1> (j)"
    )
    model = built(f"g {PORTS.format(more='', also='')} {{ {STEP.format(**USUAL).replace(joined, halves)} }}")
    assert qdqsel.lower(model, tmp_path / "o", cache_length=8, data=recorded(model)).result.cpu_nodes == 0
    assert_decodes_alike(model, tmp_path / "o", prompt=2, steps=7)


@pytest.mark.parametrize("declared", ["int64[b, t]", "int64[1, 1]"])
def test_positions_are_found_when_only_the_keys_read_them_and_the_values_grow_first(declared):
    text = f"""g (int64[b, t] ids, {declared} at, float[b, p, 8] a, float[b, p, 8] c) => (float[b, n, 8] a_next, float[b, n, 8] c_next) {{
        v = Gather(words, ids)  c_next = Concat <axis = 1> (c, v)  place = Gather(places, at)  k = Add(v, place)  a_next = Concat <axis = 1> (a, k)}}"""
    steps = [{"ids": np.int64([[3]]), "at": np.int64([[n]]), **dict.fromkeys("ac", d(1, n, 8))} for n in (1, 2)]
    job = open_job(built(text), {"cache_length": 8, "data": steps})
    assert {(feed["cache_position"].item(), feed["at"].item()) for feed in job.samples} == {(n, n) for n in range(1, 9)}


def test_a_state_of_one_size_beside_the_cache(tmp_path):
    text = """g (int64[b, t] ids, float[b, p, 8] a, float[b, 1, 8] sum) => (float[b, t, 8] y, float[b, n, 8] a_next, float[b, 1, 8] next) {
        k = Gather(words, ids)  a_next = Concat <axis = 1> (a, k)  run = CumSum(k, one)  y = Add(run, sum)  next = Slice(y, last, far, second)}"""
    model, prompt = built(text), {"ids": np.int64([[3, 4, 5]]), "a": d(1, 1, 8), "sum": d(1, 1, 8)}
    qdqsel.lower(model, tmp_path / "o", cache_length=8, data=[prompt], state={"sum": "next"})
    right, got = (each.run(None, prompt) for each in (plain_session(model), qdqsel.InferenceSession(tmp_path / "o")))
    assert min(map(snr_db, right, got)) > 45


@pytest.mark.parametrize("form", ["do_rotary = 1", "local_window_size = 3, softcap = 2.0"])
def test_a_cache_inside_group_query_attention(form, tmp_path):
    text = f"""g (int64[b, t] ids, int64[b, all] mask, float[b, 1, p, 16] a, float[b, 1, p, 16] c)
        => (float[b, t, 32] y, float[b, 1, n, 16] a_next, float[b, 1, n, 16] c_next) {{
        sum = ReduceSum <keepdims = 0> (mask, second)  less = Sub(sum, one)  used = Cast <to = 6> (less)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast <to = 6> (length)  x = Gather(table, ids)
        y, a_next, c_next = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, {form}> (x, "", "", a, c, used, total, cos, sin)}}"""
    model, angles = built(text), np.outer(range(12), 0.5 ** np.arange(8)).astype("f")
    constants = {"table": d(20, 64) / 2, "cos": np.cos(angles), "sin": np.sin(angles)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())

    def call(past, tokens):
        ids, mask = np.arange(tokens)[None] + past, np.ones((1, past + tokens), np.int64)
        return {"ids": ids, "mask": mask, "a": d(1, 1, past, 16), "c": d(1, 1, past, 16)}

    assert qdqsel.lower(model, tmp_path / "o", cache_length=8, data=[call(2, 1)]).result.cpu_nodes == 0
    session = qdqsel.InferenceSession(tmp_path / "o")
    for feed in (call(0, 3), call(8, 1)):
        assert min(map(snr_db, plain_session(model).run(None, feed), session.run(None, feed))) > 40
    with pytest.raises(qdqsel.QdqselError, match="must be all ones"):
        session.run(None, call(2, 1) | {"mask": np.int64([[0, 1, 1]])})


def test_a_first_step_keeps_no_weight_that_it_only_measures():
    text = """g (int64[b, t] ids, float[b, s, 8] source) => (float[b, s, 2, 4] y) {word = Gather(words, ids)  shape = Shape(word)
        batch = Gather(shape, first)  rest = Constant <value = int64[3] {-1, 2, 4}> ()  to = Concat <axis = 0> (batch, rest)  y = Reshape(source, to)}"""
    feeds = [{"ids": np.ones((1, n), np.int64), "source": d(1, 5, 8)} for n in (1, 2)]
    first = without_what_is_only_measured(load_model(built(text)), feeds)
    assert ("words" in first.graph.initializers, on_cpu(first, feeds)[0]["y"].shape) == (False, (1, 5, 2, 4))


def crossing():
    """It also attends to a source of 1,024 places, with 4 heads."""
    mix = """shares = Softmax(shown)  m = MatMul(shares, c_next)  ms = Unsqueeze(m, second)
        other = Transpose <perm = [0, 1, 3, 2]> (heard_keys)  r = MatMul(ms, other)  u = Softmax(r)
        w = MatMul(u, heard_values)  all = ReduceSum <keepdims = 0> (w, second)  mixed = Add(m, all)"""
    more = ", float[b, 4, 1024, 8] heard_keys, float[b, 4, 1024, 8] heard_values"
    return built(f"g {PORTS.format(more=more, also='')} {{ {STEP.format(**USUAL | {'mix': mix})} }}")


def hearing(session, heard):
    return SimpleNamespace(run=lambda names, feed: session.run(names, feed | heard))


def source_of(seed):
    return {name: Draw(seed + n, 1)(1, 4, 1024, 8) for n, name in enumerate(("heard_keys", "heard_values"))}


def logits_of(session, heard):
    return np.array([answer[0] for _, answer in decode(hearing(session, heard))])


@pytest.fixture(scope="module")
def crossing_folder(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("crossing") / "o", plain_session(crossing())
    data = [feed | source_of(n) for n in range(4) for feed, _ in decode(hearing(plain, source_of(n)), steps=3 + n % 2)]
    ports = qdqsel.quantize(crossing(), folder, data=data, cache_length=5).result.io
    assert {name: (port["type"], port.get("layout")) for name, port in ports.items()} == {
        "heard_keys": ("uint16", "transposed"),
        "heard_values": ("uint16", None),
    }
    return folder


def test_a_session_converts_a_source_once_and_again_when_it_is_refilled(crossing_folder, monkeypatch):
    converted, convert = [], PortAdapter.entered

    def counted(self, feed):
        converted.extend(name for name, x in feed.items() if name.startswith("heard") and x.dtype.kind == "f")
        return convert(self, feed)

    monkeypatch.setattr(PortAdapter, "entered", counted)
    session, plain, heard = qdqsel.InferenceSession(crossing_folder), plain_session(crossing()), source_of(10)
    for expected in (["heard_keys", "heard_values"], ["heard_values"]):
        assert snr_db(logits_of(plain, heard), logits_of(session, heard)) > 30
        assert converted == expected
        converted.clear()
        heard["heard_values"][0, :, 500:] = 0.9
    with pytest.raises(qdqsel.QdqselError, match="holds only"):
        logits_of(session, heard | {"heard_values": 1000 * heard["heard_values"]})


def test_the_drop_in_file_converts_a_source_on_the_htp(crossing_folder, tmp_path):
    right = logits_of(plain_session(crossing()), source_of(10))
    qdqsel.compile(crossing_folder, tmp_path / "compiled")
    for folder in (crossing_folder, tmp_path / "compiled"):
        session, partitions = in_plain_runtime(folder / "model.onnx")
        assert (partitions, snr_db(right, logits_of(session, source_of(10))) > 30) == (1, True)
    assert snr_db(right, logits_of(qdqsel.InferenceSession(tmp_path / "compiled"), source_of(10))) > 30
    by_adapters = [node for node in onnx.load(crossing_folder / "model.onnx").graph.node if ADAPTER in node.name]
    assert "QuantizeLinear" not in {node.op_type for node in by_adapters}


def test_a_stored_folder_of_version_2_opens():
    session, plain = qdqsel.InferenceSession(ROOT / "tests" / "stored" / "cache-2"), plain_session(crossing())
    assert snr_db(logits_of(plain, source_of(10)), logits_of(session, source_of(10))) > 30


def test_a_decoders_weights_are_improved_though_single_steps_meet_the_floor(tmp_path):
    result = qdqsel.quantize(decoder(), tmp_path / "o", data=recorded(decoder()), cache_length=8, verify=False).result
    assert "error-compensating rounding" in result.weight_edits


@pytest.mark.parametrize(("first_place", "is_doubled"), [(1, True), (40, False)])
def test_a_range_that_the_first_token_sets_gets_no_extra_headroom(first_place, is_doubled, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "places", WEIGHTS["places"] * np.float32([[first_place]] + [[1]] * 11))
    job = open_job(decoder(), {"data": recorded(decoder(), {"steps": 11}, {"steps": 10}), "cache_length": 11})
    plan = replace(Evaluator(job, Standard(), None).calibrated.plain, tails={})
    encoded, seen = plan.table()["q"].result.interval, plan.ranges["q"].interval
    assert round(encoded.reach / seen.reach / 1.5) == 1 + is_doubled
