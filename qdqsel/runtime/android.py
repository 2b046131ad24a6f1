"""Running a job on an Android device: compile here, push the context, and run the QAIRT SDK's qnn-net-run.

This follows Qualcomm's published instructions. It has not been run on hardware.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qdqsel.errors import QdqselError, gist
from qdqsel.runtime.feeds import load_feed, sanitised, save_feed
from qdqsel.runtime.process import record_failure, run_here

HOME = "/data/local/tmp/qdqsel"


def _adb(serial: str, *words: object, timeout: float = 300) -> str:
    command = ["adb", *(["-s", serial] if serial else []), *map(str, words)]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=timeout)
    except OSError:
        raise QdqselError("adb is not on the PATH. Install Android's platform tools.") from None
    except subprocess.TimeoutExpired:
        raise QdqselError(f"adb gave no answer in {timeout:.0f} s") from None
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise QdqselError(f"adb {words[0]} failed: {gist(output)}. Check `adb devices`.")
    return output.strip()


def description(serial: str) -> str:
    return _adb(serial, "shell", "getprop ro.soc.model")


def install_tools(serial: str, arch: str) -> None:
    root = os.environ.get("QAIRT_SDK_ROOT") or os.environ.get("QNN_SDK_ROOT")
    if not root or arch == "emulator":
        raise QdqselError("Running on Android needs a real chip, and QAIRT_SDK_ROOT set to the SDK's folder.")
    libraries = ("libQnnHtp.so", "libQnnSystem.so", f"libQnnHtp{arch.upper()}Stub.so")
    files = [
        Path(root, "bin", "aarch64-android", "qnn-net-run"),
        *(Path(root, "lib", "aarch64-android", name) for name in libraries),
        Path(root, "lib", f"hexagon-{arch}", "unsigned", f"libQnnHtp{arch.upper()}Skel.so"),
    ]
    for file in files:
        if not file.is_file():
            raise QdqselError(f"{file} is missing. Set QAIRT_SDK_ROOT to an SDK that supports {arch}.")
    _adb(serial, "shell", f"mkdir -p {HOME}")
    _adb(serial, "push", *files, HOME)
    _adb(serial, "shell", f"chmod 755 {HOME}/qnn-net-run")


def run_over_adb(folder: Path, serial: str, timeout: float) -> None:
    job, stage = json.loads((folder / "job.json").read_text("utf-8")), folder / "device"
    stage.mkdir()
    (folder / "job.json").write_text(json.dumps(job | {"context": str(stage / "model.onnx"), "samples": 0}), "utf-8")
    run_here(folder, timeout)
    outcome = json.loads((folder / "outcome.json").read_text("utf-8"))
    if outcome.keys() & {"failure", "trouble", "bug"}:
        return
    try:
        if (
            outcome["partitions"] != 1
            or any(partition is None for _, _, partition in outcome["assigned"])
            or job["state"]
        ):
            raise QdqselError("qnn-net-run runs one context, with no CPU nodes and no state fed back")
        _run_on_device(folder, stage, serial, job["samples"], timeout)
        outcome |= {"on_device": True, "chip": description(serial)}
    except QdqselError as error:
        record_failure(folder, str(error))
    else:
        (folder / "outcome.json").write_text(json.dumps(outcome), "utf-8")


def _run_on_device(folder: Path, stage: Path, serial: str, samples: int, timeout: float) -> None:
    graph, lines = onnx.load(stage / "model.onnx").graph, []
    (context,) = graph.node
    if len({sanitised(value.name) for value in graph.output}) < len(graph.output):
        raise QdqselError("qnn-net-run would write two outputs to one file. Rename them with letters and digits")
    for n in range(samples):
        feed, words = load_feed(folder / f"in-{n}.npz"), []
        for slot, name in enumerate(context.input):  # the context lacks any input that nothing reads
            if re.search(r"\s|:=", name):
                raise QdqselError(f"qnn-net-run's input list cannot name the input {name!r}. Rename it")
            feed[name].tofile(stage / f"in-{n}-{slot}.raw")
            words.append(f"{name}:=in-{n}-{slot}.raw")
        lines.append(" ".join(words) + "\n")
    (stage / "list.txt").write_text("".join(lines), "utf-8", newline="\n")
    there, (binary,) = f"{HOME}/{uuid.uuid4().hex}", stage.glob("*.bin")
    command = [
        f"{HOME}/qnn-net-run", "--backend", f"{HOME}/libQnnHtp.so", "--retrieve_context", binary.name,
        "--input_list", "list.txt", "--output_dir", "out", "--use_native_input_files", "--use_native_output_files",
    ]  # fmt: skip
    search_path = shlex.quote(f"{HOME};/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp")
    try:
        _adb(serial, "push", stage, there)
        environment = f"LD_LIBRARY_PATH={HOME} ADSP_LIBRARY_PATH={search_path}"
        _adb(serial, "shell", f"cd {there} && {environment} {shlex.join(command)}", timeout=timeout)
        _adb(serial, "pull", f"{there}/out", stage / "out")
    finally:
        _adb(serial, "shell", f"rm -rf {there}")
    for n in range(samples):
        save_feed(
            folder / f"out-{n}.npz", {value.name: _read(stage / "out" / f"Result_{n}", value) for value in graph.output}
        )


def _read(results: Path, value: Any) -> np.ndarray:
    """Some versions of qnn-net-run add `_native` to a name."""
    files = {
        sanitised(file.relative_to(results).as_posix().removesuffix(".raw")): file for file in results.rglob("*.raw")
    }
    file = files.get(f"{sanitised(value.name)}_native") or files.get(sanitised(value.name))
    tensor = value.type.tensor_type
    shape, dtype = [dim.dim_value for dim in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if file is None or file.stat().st_size != np.prod(shape) * dtype.itemsize:
        raise QdqselError(f"qnn-net-run wrote no whole file for the output {value.name!r}")
    return np.fromfile(file, dtype).reshape(shape)
