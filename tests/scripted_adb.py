"""Stands in for adb, to test commands, files and quoting. It computes nothing: each input comes back as the output."""

import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

ROOT, FAULT = Path(sys.argv[0]).parent, os.environ.get("ADB_FAULT")


def on_device(path):
    return ROOT / path.lstrip("/")


def run_network(words):
    folder = on_device(words[1])
    assert (folder / words[words.index("--retrieve_context") + 1]).stat().st_size
    if FAULT == "crash":
        sys.exit("Segmentation fault")
    time.sleep(60 * (FAULT == "hang"))
    for n, line in enumerate((folder / "list.txt").read_text().splitlines()):
        name, file = line.split(":=")
        assert name == "in0"
        (folder / "out" / f"Result_{n}").mkdir(parents=True)
        if FAULT != "silence":
            shutil.copy(folder / file, folder / "out" / f"Result_{n}" / "out0_native.raw")


with (ROOT / "calls").open("a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
verb, *rest = sys.argv[3:] if sys.argv[1] == "-s" else sys.argv[1:]
if verb == "push":
    for source in rest[:-1]:
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, on_device(rest[-1]))
elif verb == "pull":
    shutil.copytree(on_device(rest[0]), rest[1])
elif (words := shlex.split(rest[0]))[0] == "mkdir":
    on_device(words[-1]).mkdir(parents=True, exist_ok=True)
elif words[0] == "rm":
    shutil.rmtree(on_device(words[-1]))
elif words[0] == "getprop":
    print(os.environ.get("ADB_CHIP", "SM8550"))
elif words[0] == "cd":
    run_network(words)
