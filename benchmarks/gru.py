"""The compiler's latency estimate for a 50-step GRU, stock and lowered: `python benchmarks/gru.py`."""

import itertools

from common import table

from qdqsel.graph.encodings import U8, U16
from qdqsel.pipeline.attempts import lower_unverified
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.backend import estimate
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import single_op, with_qdq


def rows():
    for arch, dtype, hidden in itertools.product(("v81", "v73"), (U8, U16), (128, 256, 512)):
        d = Draw(0, 1)
        weights = [
            d.weight(1, *shape, reach=hidden**-0.5) for shape in ((3 * hidden, 64), (3 * hidden, hidden), (6 * hidden,))
        ]
        inputs = [d(50, 1, 64, low=-1, high=1), *weights, None, d(1, 1, hidden, low=-1, high=1)]
        example = single_op("GRU", *inputs, outputs=[True, True], hidden_size=hidden, linear_before_reset=1)
        job = open_job(with_qdq(example, dtype).model, {"arch": arch})
        found = [estimate(model, job.settings.target) for model in (job.original, lower_unverified(job).model)]
        cells = [
            f"{each.estimated_us:,}" + f" ({each.uncosted_ops} uncosted)" * bool(each.uncosted_ops) for each in found
        ]
        yield (
            arch,
            f"u{8 * dtype.itemsize}",
            hidden,
            *cells,
            f"{found[0].estimated_us / found[1].estimated_us:.1f}",
        )


table(["arch", "type", "hidden", "stock, µs", "lowered, µs", "ratio"], rows())
