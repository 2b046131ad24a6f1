import numpy as np
import onnx
import pytest
from support import parse

from qdqsel import QdqselError
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime import cpu
from qdqsel.samples.observe import observe, values_of
from qdqsel.samples.splitting import held_out, with_tuning
from qdqsel.sweeps.small_models import from_text, single_op

MODEL = parse("g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
FEEDS = [{"x": np.float32([n, -n]), "i": np.int64([n % 2])} for n in range(12)]


def read(data):
    return [
        {name: (array.dtype, array.tolist()) for name, array in feed.items()}
        for feed in open_job(MODEL, {"data": data}).samples
    ]


def stacked(folder):
    np.savez_compressed(
        folder / "s.npz",
        x=np.asfortranarray([feed["x"] for feed in FEEDS], float),
        i=np.int32([feed["i"] for feed in FEEDS]),
    )
    return folder / "s.npz"


def one_file_each(folder):
    for n, feed in enumerate(FEEDS):
        np.savez(folder / f"sample{n}.npz", **feed)
    return folder


def onnx_data_sets(folder):
    for n, feed in enumerate(FEEDS):
        (folder / f"test_data_set_{n}").mkdir()
        for slot, array in enumerate(feed.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"test_data_set_{n}" / f"input_{slot}.pb")
    return folder


def input_list(line, encoding="utf-8", end="\n"):
    def write(folder):
        (folder / "raw files").mkdir()
        for n, feed in enumerate(FEEDS):
            for name, array in feed.items():
                array.astype("f").tofile(folder / "raw files" / f"{name}{n}.raw")
        lines = ["#y", *(line.format(n) for n in range(len(FEEDS))), ""]
        (folder / "list.TXT").write_bytes(end.join(lines).encode(encoding))
        return folder / "list.TXT"

    return write


class Reader:
    def __init__(self, _):
        self.rest = iter(FEEDS)

    def get_next(self):
        return next(self.rest, None)


@pytest.mark.parametrize(
    "source",
    [
        stacked,
        one_file_each,
        onnx_data_sets,
        input_list('i:="raw files/i{0}.raw" x:="raw files/x{0}.raw"'),
        input_list(' "raw files\\x{0}.raw"\t"raw files\\i{0}.raw" ', "utf-8-sig", "\r\n\r\n"),
        Reader,
        lambda _: iter(FEEDS),
    ],
)
def test_every_form_gives_the_same_samples(source, tmp_path):
    assert read(source(tmp_path)) == [
        {name: (array.dtype, array.tolist()) for name, array in feed.items()} for feed in FEEDS
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1, np.nan]}, "'x' in sample 1 holds NaN"),
        ({"x": [1, 1e300]}, "beyond float32"),
        ({"x": [1, 2, 3]}, r"'x' in sample 1 has the shape \[3\]"),
        ({"i": [0.5]}, "'i' in sample 1 holds values that int64 cannot"),
        ({"i": None}, "'i' is missing from sample 1"),
        ({"i": None, "j": [0]}, "sample 1: Unknown input 'j'"),
    ],
)
def test_a_bad_sample_is_named_with_its_input(change, message):
    with pytest.raises(QdqselError, match=message):
        read([FEEDS[0], {name: value for name, value in (FEEDS[1] | change).items() if value is not None}])


IMAGES = np.random.default_rng(0).normal(size=(5, 3, 4, 6)).astype("f")


def samples(data, shape="1,3,4,6"):
    return open_job(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}"), {"data": data}).samples


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path, x=IMAGES) or path,
        lambda path: np.savez(path, *IMAGES) or path,
        lambda path: np.savez(path, *IMAGES[:, None]) or path,
        lambda path: np.savez(path, x=IMAGES, labels=np.array([{}] * 5)) or path,
        lambda _: {"x": IMAGES},
        lambda _: {"x": IMAGES[:, None]},
        lambda _: [{"x": image} for image in IMAGES],
    ],
)
def test_images_as_people_save_them(save, tmp_path):
    np.testing.assert_array_equal(
        [feed["x"] for feed in samples(save(tmp_path / "s.npz"))], IMAGES[:, None], strict=True
    )


def test_the_way_that_samples_were_read_is_said_where_it_could_be_otherwise():
    assert samples({"x": IMAGES}).notes == []
    assert "'labels', which is no input" in samples({"x": IMAGES, "labels": np.arange(5)}).notes[0]
    assert (len(rows := samples({"x": IMAGES}, "N,3,4,6")), rows.notes) == (5, [])


def test_channels_last_is_named_as_the_likely_mistake():
    with pytest.raises(QdqselError, match="looks like NHWC"):
        samples({"x": np.moveaxis(IMAGES, 1, -1)})


@pytest.mark.parametrize("saved_as", ["float32", "int32"])
def test_raw_ids_under_a_sanitised_name(saved_as, tmp_path):
    model = parse("g (int32[3] x) => (int32[3] y) { y = Abs(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "/ids:0"
    np.array([101, 0, 30000], saved_as).tofile(tmp_path / "ids.raw")
    (tmp_path / "list.txt").write_text("_ids_0:=ids.raw")
    assert [feed["/ids:0"].tolist() for feed in open_job(model, {"data": tmp_path / "list.txt"}).samples] == [
        [101, 0, 30000]
    ]


def test_a_tolerance_that_was_surely_meant_in_per_cent_is_refused():
    with pytest.raises(QdqselError, match=r"0\.4%"):
        open_job(MODEL, {"tolerance": "0.4"})


@pytest.mark.parametrize(
    ("given", "sizes"), [(2, (2, 0, 0)), (10, (8, 0, 2)), (14, (11, 0, 3)), (15, (10, 2, 3)), (50, (32, 8, 10))]
)
def test_where_samples_are_few_tuning_shares_calibrations(d, given, sizes):
    samples = open_job(single_op("Tanh", d()).model, {"data": [{"in0": d()} for _ in range(given)]}).samples
    rest, exam = held_out(samples, False)
    assert tuple(len(each or ()) for each in (*with_tuning(rest, False), exam)) == sizes


def test_calibration_in_stretches_sees_what_one_run_does(d, monkeypatch):
    model, feeds = from_text("a = Abs(x)  b = Exp(a)  c = Mul(b, x)  e = Neg(c)  y = Add(e, a)", {"x": d(4, 8)})
    graph, x = (job := open_job(model, {})).prepared.graph, feeds[0]["x"]
    monkeypatch.setattr(cpu, "_STRETCH_ELEMENTS", 40)
    (stretches,) = (list(map(sorted, each)) for each in cpu.watch_in_stretches(job.prepared, set("abcey"), feeds))
    assert stretches == [["x"], ["a", "b"], ["c", "e"], ["y"]]
    found = observe(job.prepared, values_of(graph), feeds, 1, {})
    y = abs(x) - np.exp(abs(x)) * x
    assert (*found["y"].interval(), found["x"].high, found["y"].samples) == pytest.approx(
        (y.min(), y.max(), x.max(), 1)
    )
