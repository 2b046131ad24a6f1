import numpy as np
import onnx
import pytest
from support import parse

from qdqsel import QdqselError
from qdqsel.pipeline.job import open_job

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
        ({"j": [0]}, "sample 1: Unknown input 'j'"),
    ],
)
def test_a_bad_sample_is_named_with_its_input(change, message):
    with pytest.raises(QdqselError, match=message):
        read([FEEDS[0], {name: value for name, value in (FEEDS[1] | change).items() if value is not None}])
