import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import onnx
import pytest
from support import ESTIMATES, QDQ_MODEL, ROOT, SAMPLES, cli, parse

import qdqsel
from qdqsel.policy import tolerances
from qdqsel.policy.tolerances import Key
from qdqsel.sweeps import results

ONE = "gru-u8-rewritten-small-seed0"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


def saved(folder):
    path = folder / "results.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def test_rows_say_what_ran_where_and_the_table_reads_back(tmp_path):
    assert cli("sweep", "-k", "gru-u8-native-small", "--out", tmp_path).returncode == 0
    for row in saved(tmp_path):
        assert (row["status"], row["ran_on"], row["types"]["float"]) == ("pass", "emulator", {})
        assert row["latency_source"] == ("estimated by the compiler" if ESTIMATES else None)
        assert 0 < row["error"] <= row["bound"]
        assert row["versions"].keys() == {"onnxruntime", "onnxruntime-qnn", "qairt"}
    table, key = tolerances.load(tmp_path / "tolerances.toml"), Key("GRU", "native", "u8", "emulator")
    assert table[key].note.startswith("2 cases")
    assert table[key._replace(arch="v73")][:2] == (0.03, "published")
    as_if_on_a_device = results.measured_table(
        table, [row | {"ran_on": "device", "error": 0.07} for row in saved(tmp_path)]
    )
    assert as_if_on_a_device[key._replace(arch="v73")][:2] == (pytest.approx(0.07), "measured")


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("hardswish-float", "ElementWiseNeuron"),
        ("reducesum-u8", "ReduceSum"),
        ("reducemean-u8", "ReduceMean"),
        ("gemm-transposed-u8", "FullyConnected"),
    ],
)
def test_a_form_that_the_provider_doubts_is_measured_on_its_own_kernel(tmp_path, case, kernel):
    (row,) = qdqsel.sweep(out=tmp_path, k=f"{case}-native-large", jobs=1)
    assert (row["status"], row["types"]["float" if "float" in case else "integer"]) == ("pass", {kernel: 1})


def test_a_users_model(tmp_path):
    (row,) = qdqsel.sweep([QDQ_MODEL], out=tmp_path, data=SAMPLES)
    assert (row["case"], row["status"], row["cpu_nodes"]) == (QDQ_MODEL.name, "pass", 0)


def test_an_integer_row_that_ran_in_float_fails_however_accurate(tmp_path):
    (row,) = qdqsel.sweep(out=tmp_path, k="gru-bidirectional-u16-rewritten-small-seed0", node_budget=5)
    assert row["error"] < 0.004
    assert row["status"] == "fail"
    assert "ran in float" in row["note"]


def test_an_unfaithful_path_is_skipped_and_the_emulator_is_no_device(tmp_path):
    (row,) = qdqsel.sweep(out=tmp_path, k="u16-weights", arch="emulator")
    assert (row["status"], "constant" in row["note"]) == ("skipped", True)
    with pytest.raises(qdqsel.QdqselError, match="emulator is not a device"):
        qdqsel.sweep(out=tmp_path, k=ONE, on="local")


@posix
def test_a_killed_sweep_resumes_with_nothing_lost(tmp_path):
    words = ["sweep", "-k", "softsign", "-j", "1", "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "qdqsel", *words]) as child:
        while len(saved(tmp_path)) < 2 and child.poll() is None:
            time.sleep(0.02)
        child.send_signal(signal.SIGKILL)
    before = [row | {"note": "from before"} for row in saved(tmp_path)]
    assert 2 <= len(before) < 6
    results.save(tmp_path, before)
    assert cli(*words).returncode == 0
    assert len(saved(tmp_path)) == 6
    assert all(row in saved(tmp_path) for row in before)


@pytest.mark.skipif(sys.platform == "win32", reason="Dask's own LocalCluster does not start under Wine")
def test_dask_spreads_the_cases(tmp_path):
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        rows = qdqsel.sweep(out=tmp_path, k="trilu-u8", dask=cluster.scheduler_address)
    assert [row["status"] for row in rows] == ["pass", "pass"]


@pytest.fixture
def sshd(tmp_path, monkeypatch):
    """A real server on loopback, with keys of its own."""
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs openssh-server")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    config = f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
    (tmp_path / "config").write_text(config + "StrictModes no\nPidFile none\nPasswordAuthentication no\nUsePAM yes\n")
    client = f"ssh -F none -p {port} -i {tmp_path}/user -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile={tmp_path}/known"
    monkeypatch.setenv("QDQSEL_SSH", client)
    monkeypatch.setenv("QDQSEL_REMOTE_PYTHON", sys.executable)
    with subprocess.Popen([program, "-D", "-e", "-f", tmp_path / "config"], stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            yield server
        finally:
            server.kill()


def test_over_ssh_and_a_lost_connection_costs_one_row(sshd, tmp_path, monkeypatch):
    place = f"ssh:{getpass.getuser()}@127.0.0.1"
    flaky = tmp_path / "flaky"  # the second connection, which is the first case's, drops
    flaky.write_text(
        f'#!/bin/sh\necho >> {flaky}.calls\n[ $(wc -l < {flaky}.calls) = 2 ] && exit 255\nexec {os.environ["QDQSEL_SSH"]} "$@"\n'
    )
    flaky.chmod(0o755)
    monkeypatch.setenv("QDQSEL_SSH", str(flaky))
    rows = qdqsel.sweep(out=tmp_path / "out", k="trilu-u8", on=place)
    assert [(row["status"], row["ran_on"]) for row in rows] == [("error", None), ("pass", "emulator")]
    assert [row["status"] for row in qdqsel.sweep(out=tmp_path / "out", k="trilu-u8", on=place)] == ["pass", "pass"]
    sshd.kill()
    with pytest.raises(qdqsel.QdqselError, match="Nothing can run on ssh"):
        qdqsel.sweep(out=tmp_path / "out", k=ONE, on=place)


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """A scripted adb, whose device is a folder, and an SDK of empty files."""
    for name in (
        "bin/aarch64-android/qnn-net-run",
        "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so",
        *(f"lib/aarch64-android/libQnn{each}.so" for each in ("Htp", "System", "HtpV73Stub")),
    ):
        (tmp_path / "the sdk" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "the sdk" / name).touch()
    (tmp_path / "adb").write_text(f"#!{sys.executable}\n" + (ROOT / "tests" / "scripted_adb.py").read_text())
    (tmp_path / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path / "the sdk"))
    return tmp_path


@posix
def test_adb_pushes_the_context_and_reads_the_results(phone):
    (row,) = qdqsel.sweep(out=phone / "out", k="trilu-u8-rewritten-small", on="adb:my phone; $(x)")
    calls = [json.loads(line) for line in (phone / "calls").read_text().splitlines()]
    assert all(call[:2] == ["-s", "my phone; $(x)"] for call in calls)
    (command,) = (call[3] for call in calls if "--retrieve_context" in call[-1])
    assert "ADSP_LIBRARY_PATH='/data/local/tmp/qdqsel;" in command
    assert command.endswith("--input_list list.txt --output_dir out --use_native_input_files --use_native_output_files")
    # The script echoes each input as the output, so the row must fail: its figures come from the device's files.
    assert (row["ran_on"], row["chip"], row["status"]) == ("device", "SM8550", "fail")
    assert 0.1 < row["error"] < 1
    assert all(path.is_file() for path in (phone / "data/local/tmp/qdqsel").iterdir())


@posix
@pytest.mark.parametrize(
    ("fault", "note"), [("crash", "Segmentation fault"), ("silence", "no whole file"), ("hang", "no answer")]
)
def test_a_fault_on_the_phone_costs_one_row(phone, monkeypatch, fault, note):
    monkeypatch.setenv("ADB_FAULT", fault)
    (row,) = qdqsel.sweep(out=phone / "out", k="trilu-u8-rewritten-small", on="adb", timeout=8)
    assert row["status"] == "error"
    assert note in row["note"]


@posix
def test_the_phones_own_chip_is_the_target_and_a_missing_sdk_file_is_named(phone, monkeypatch):
    with pytest.raises(qdqsel.QdqselError, match=r"has the 8 Gen 2 .* for the 8 Elite Gen 5"):
        qdqsel.sweep(out=phone / "out", k=ONE, on="adb", arch="v81")
    monkeypatch.setenv("ADB_CHIP", "SM8850")
    with pytest.raises(qdqsel.QdqselError, match=r"libQnnHtpV81Stub\.so is missing"):
        qdqsel.sweep(out=phone / "out", k=ONE, on="adb")


@posix
def test_an_input_that_nothing_reads_is_not_listed_for_the_phone(phone):
    onnx.save(parse("g (float[4] unread, float[4] in0) => (float[4] out0) {out0 = Abs(in0)}"), phone / "m.onnx")
    (row,) = qdqsel.sweep(
        [phone / "m.onnx"], out=phone / "out", on="adb", data={"unread": [0] * 4, "in0": [1, 2, 3, 4]}
    )
    assert row["status"] == "pass", row["note"]
