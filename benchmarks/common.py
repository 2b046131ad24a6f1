"""What the benchmarks share. Each prints a Markdown table; docs/benchmarks.md holds the current ones."""

import json
import subprocess
import sys

_MEASURED = """
import json, resource, sys, time
{setup}
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print(json.dumps([seconds, peak / 1024]), file=sys.__stdout__)
"""


def measured(work, setup=""):
    """Seconds and peak megabytes of some Python, in a process of its own. Linux only."""
    script = _MEASURED.format(setup=setup, work=work)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def command(*words):
    """Seconds and peak megabytes of a qdqsel command, from the start of its process."""
    line = [sys.executable, "-m", "qdqsel", *map(str, words)]
    return measured(f"subprocess.run({line!r}, stdout=subprocess.DEVNULL, check=True)", "import subprocess")


def table(header, rows):
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
