"""Limits on input, set well above what real models need. docs/limits.md explains each."""

NODES = 2_000_000
NESTING = 24
UNROLLED_NODES = 20_000  # the default node budget of one group
FOLDED_BYTES = 256 << 20
SAMPLE_BYTES = 2 << 30
ROUNDS = 64  # of select, decide and build. Each level of nesting takes one or two
CPU_SECONDS = 300  # for one sample
BACKEND_SECONDS = 3600


CACHE_SLOTS = 8192  # of --cache-length. The exam decodes up to the last, and each step reads them all
