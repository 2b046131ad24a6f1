import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from support import ROOT, cli
from tiny_llm import (
    IDS,
    KEPT_ROWS,
    LLAMA2_SETTINGS,
    LLAMA2_TEXT,
    LOGITS,
    MESSAGES,
    RICH_TEMPLATE,
    START,
    VARIANTS,
    write_checkpoint,
    write_llama2_tokenizer,
)

import qdqsel
from qdqsel.llm.agreement import agreement, slice_summary
from qdqsel.llm.blocks import Rotated
from qdqsel.llm.bundle import Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.chunks import advice
from qdqsel.llm.config import Config, read_architecture
from qdqsel.llm.genai import checking, stages
from qdqsel.llm.graphs import block_graph, new_names, past_names
from qdqsel.llm.memory import check_fit, memory_warnings
from qdqsel.llm.model import Model
from qdqsel.llm.passages import read_passages, token_rows
from qdqsel.llm.quantizing import Quantizer
from qdqsel.llm.rope import rotation
from qdqsel.llm.runner import Graph, GraphPart
from qdqsel.llm.sampling import Sampling, sampler
from qdqsel.llm.text import Text, chat_settings, read_tokenizer
from qdqsel.runtime import provider
from qdqsel.runtime.backend import Sharer
from qdqsel.runtime.cpu import open_on_cpu

CONTEXT, CHUNK = 32, 8
STORED = ROOT / "tests" / "stored"


def hiding_slot_0(feed):
    return {name: np.maximum(mask, np.arange(mask.shape[1]) == 0) for name, mask in feed.items() if "mask" in name}


def words_of(folder, chat):
    return Text(json.loads((folder / "tokenizer.json").read_text("utf-8")), chat)


def float_logits(folder, ids, tokens=CHUNK, context=64, first=START):
    """By the float blocks. The first token is run like any other, and its own slot stays hidden."""
    source, ids = Rotated(Checkpoint(folder, context)), [first, *ids]
    config, table = source.config, source.embeddings(np.float32)
    blocks = [*(source.layer(n, table[:9]) for n in range(config.layers)), source.head(0)]
    empty = {
        name: np.zeros((1, config.kv_heads, config.head_dim), np.float32)
        for n in range(config.layers)
        for name in new_names(n)
    }
    with ExitStack() as stack:
        runs = [stack.enter_context(open_on_cpu(block_graph(block, config, tokens, context).model)) for block in blocks]
        parts = [GraphPart(lambda feed, run=run: run(feed | hiding_slot_0(feed))) for run in runs]
        graph, cache = Graph(parts, tokens, table), KVCache(empty, config, context)
        return np.vstack([graph(cache, ids[start : start + tokens]) for start in range(0, len(ids), tokens)])[1:]


BUILDS = {
    "llama": {"kv_cache": "u16"},
    "qwen3": {},
    "qwen2": {"max_part_size": "140kB"},
    "gemma3": {"one_graph": True},
}


@pytest.fixture(scope="module", params=BUILDS)
def built(request, tmp_path_factory):
    folder, (family, changes), options = tmp_path_factory.mktemp("llm"), VARIANTS[request.param], BUILDS[request.param]
    checkpoint = write_checkpoint(folder / "in", family, **changes)
    reports = qdqsel.llm.build(checkpoint, folder / "out", context=CONTEXT, chunk=CHUNK, **options)
    assert ("prefill" in reports) != options.get("one_graph", False)
    assert {
        (each.result["partitions"], each.result["cpu_nodes"], each.result["float_ops"]) for each in reports.values()
    } == {(1, 0, 0)}
    assert 0.9 < reports["decode"].result["agreement"]["top1"] <= 1
    if "max_part_size" in options:
        assert len(reports) == len(list((folder / "out").glob("*.bin"))) > 2
        assert max(file.stat().st_size for file in (folder / "out").glob("*.bin")) <= 140_000
    return folder


@pytest.mark.parametrize("length", [CHUNK - 3, CHUNK, 2 * CHUNK + 1, CONTEXT - 2])
def test_the_emulator_follows_the_float_model_at_any_prompt_length(built, length):
    got, truth = Model(built / "out").logits(IDS[:length]), float_logits(built / "in", IDS[:length])
    assert np.linalg.norm(got - truth) < 0.06 * np.linalg.norm(truth)


def test_a_second_prompt_sees_no_stale_state_and_sampling_follows_its_seed(built):
    model = Model(built / "out", on="cpu")

    def answer(prompt, **options):
        return [token.id for token in model.generate(prompt, max_tokens=2 * CONTEXT, **options)]

    first = answer("hi")
    answer("something else")
    assert answer("hi") == first
    assert (
        answer("hi", temperature=1, seed=1)
        == answer("hi", temperature=1, seed=1)
        != answer("hi", temperature=1, seed=2)
    )
    assert answer("hi", stop_tokens=first[:1]) == first[:1]


def test_the_command_streams_text_alone_to_stdout(built, tmp_path):
    done = cli("llm", "generate", built / "out", "--prompt", "hi", "--max-tokens", 3, "--logits", tmp_path / "l.npy")
    assert "Time to first token" in done.stderr
    assert len(done.stdout) <= 4
    assert np.load(tmp_path / "l.npy").shape == (3, 258)


@pytest.mark.parametrize(("prompt", "message"), [(" ", "empty"), ("x" * CONTEXT, "larger `context`")])
def test_an_empty_or_overlong_prompt_is_refused(built, prompt, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.llm.generate(built / "out", prompt)


@pytest.mark.parametrize("name", ["decode_qnn.bin", "embeddings.npy"])
def test_an_altered_bundle_is_refused(built, tmp_path, name):
    copy = shutil.copytree(built / "out", tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-1] + b"?")
    with pytest.raises(qdqsel.QdqselError, match="altered"):
        qdqsel.llm.generate(copy, "hi")


@pytest.mark.parametrize("built", ["qwen2"], indirect=True)
def test_a_build_never_replaces_a_file_that_it_did_not_write(built, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "decode.onnx").write_text("mine")
    with pytest.raises(qdqsel.QdqselError, match=r"decode\.onnx would be replaced"):
        qdqsel.llm.build(built / "in", tmp_path / "out", context=CONTEXT)
    folder = shutil.copytree(built / "out", tmp_path / "again")
    (folder / "notes.txt").write_text("mine")
    qdqsel.llm.build(built / "in", folder, context=CONTEXT, verify=False)
    assert [(folder / "notes.txt").read_text(), (tmp_path / "out" / "decode.onnx").read_text()] == ["mine"] * 2
    assert not list(folder.glob("*-2*"))


def test_characters_of_several_bytes_are_never_split(built):
    text = words_of(built / "out", {})
    ids = text.encode("é😀")
    assert [text.decode(ids[:n], finished=False) for n in range(1, 7)] == ["", "é", "é", "é", "é", "é😀"]


def visible(cache, tokens):
    """The values that each of the next tokens sees in the past."""
    feed = cache.feed(tokens)
    return [sorted(feed["past_value_0"][0, 0, row[:-tokens] == 0, 0].tolist()) for row in feed["mask"]]


def test_the_window_slides_past_all_but_the_first_token_and_the_cache_is_never_copied():
    def token(number):
        return dict.fromkeys(new_names(0), np.full((1, 1, 2), number, np.uint8))

    cache = KVCache(token(0), Config(1, 2, 1, 1, 2, 9, 1e-5, False, True, 99, [1.0]), 4)
    before = cache.feed(1)["past_key_0"]
    for number in range(1, 8):
        cache.append(token(number), 1)
    assert (visible(cache, 2), cache.position) == ([[0, 6, 7], [0, 7]], 8)
    assert cache.feed(2)["past_key_0"] is before
    assert before.flags.c_contiguous


def test_a_kept_cache_runs_only_what_is_new_and_changes_no_answer(built, monkeypatch):
    model, turns, ran = Model(built / "out", on="cpu"), [{"role": "user", "content": "hello"}], []
    call = Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda graph, cache, ids: ran.extend(ids) or call(graph, cache, ids))

    def answer(**options):
        ran.clear()
        return np.array([token.logits for token in model.generate(turns, max_tokens=3, logits=True, **options)])

    answer(keep_cache=True)
    for conversation in (
        [*turns, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "why"}],
        [{"role": "user", "content": "help"}],
    ):
        turns[:] = conversation
        fresh, whole = answer(), len(ran)
        np.testing.assert_allclose(answer(keep_cache=True), fresh, atol=0.01)
        assert len(ran) <= whole - len("u:hel")


def test_chat_answers_each_line_and_outlasts_the_context(built):
    done = cli(
        "llm",
        "chat",
        built / "out",
        "--on",
        "cpu",
        "--max-tokens",
        2,
        "--top-k",
        1,
        "--temperature",
        5,
        input="hello there\n\n" * 4,
    )
    assert (done.returncode, done.stderr.count("Time to first token")) == (0, 4), done.stderr


def test_the_chat_template_renders_as_in_transformers(tmp_path):
    text = words_of(write_checkpoint(tmp_path), {"template": RICH_TEMPLATE, "eos_token": "</s>"})
    assert (
        text.prompt(MESSAGES, arguments={"enable_thinking": False})
        == np.load(LOGITS)["chat"].tolist()
        != text.prompt(MESSAGES)
    )


def test_sampling_keeps_to_the_top_k_and_penalises_repeats():
    logits, draw = np.float32([3, 0, 2.9, 2.8, -1]), sampler(Sampling(1.0, top_k=2), 0, [])
    assert {draw(logits) for _ in range(50)} == {0, 2}
    draw = sampler(Sampling(repetition_penalty=1.5), 0, [0])
    assert [draw(logits) for _ in range(3)] == [2, 3, 0]


def test_4_bit_weights_are_stored_as_such_and_the_checkpoints_sampling_is_kept(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "in", "mistral")
    (checkpoint / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 9, "top_k": 1}))
    reports = qdqsel.llm.build(checkpoint, tmp_path / "out", context=16, weights="int4")
    stored = [
        each.data_type
        for each in onnx.load(tmp_path / "out" / "decode.qdq.onnx").graph.initializer
        if len(each.dims) == 2 and min(each.dims) > 8
    ]
    assert stored.count(onnx.TensorProto.INT4) == 14 - len(reports["decode"].result["in_8_bits"]) > 8
    model = Model(tmp_path / "out", on="cpu")
    greedy, own, wide = (
        [token.id for token in model.generate("hi", max_tokens=8, **options)]
        for options in ({}, {"sample": True}, {"sample": True, "top_k": 0})
    )
    assert greedy == own != wide


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (2, {"max_part_size": "50MB"}, "takes 100.93 MB. Raise `max_part_size`"),
        (2, {"max_part_size": "big"}, "Cannot read `max_part_size`"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(tmp_path, layers, options, message):
    sizes = {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "num_hidden_layers": layers, **sizes}))
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.llm.build(tmp_path, tmp_path / "out", **options)


def test_a_model_of_7b_is_not_refused_since_the_limit_is_for_each_part():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 32768}
    config = read_architecture({"model_type": "mistral", "num_hidden_layers": 32, **sizes}, 512).config
    check_fit(config, "int8", 10**9)
    (warning,) = memory_warnings(Bundle(config, 512, 32, 1, [], {}), "int8", "u8")
    assert "14.3 GB" in warning
    assert "--share-weights" in warning


def test_a_context_beyond_the_models_positions_is_refused(tmp_path):
    with pytest.raises(qdqsel.QdqselError, match="at most 16 positions"):
        qdqsel.llm.build(write_checkpoint(tmp_path, max_position_embeddings=16), tmp_path / "out", context=32)


@pytest.mark.parametrize("name", LLAMA2_SETTINGS)
def test_llama_2s_tokenizer_puts_spaces_where_transformers_does(tmp_path, name):
    source = Checkpoint(write_llama2_tokenizer(write_checkpoint(tmp_path), **LLAMA2_SETTINGS[name]), CONTEXT)
    assert Text(read_tokenizer(source), {}).encode(LLAMA2_TEXT) == np.load(LOGITS)[name].tolist()


@pytest.mark.parametrize("family", ["phi3", "mistral", "granite"])
def test_transformers_leaves_some_families_tokenizers_alone(tmp_path, family):
    source = Checkpoint(write_llama2_tokenizer(write_checkpoint(tmp_path, family)), CONTEXT)
    assert Text(read_tokenizer(source), {}).encode(LLAMA2_TEXT) == [6, 3, 5, 2, 3, 5, 2, 3, 6]  # by transformers 5


def test_a_context_that_would_need_longropes_long_factors_is_refused(tmp_path):
    family, changes = VARIANTS["phi4_short"]
    with pytest.raises(qdqsel.QdqselError, match="64 or less"):
        qdqsel.llm.build(write_checkpoint(tmp_path, family, **changes), tmp_path / "out", context=65)


def test_any_first_token_of_a_template_starts_a_sequence_in_the_runner_and_in_genai(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "in")
    (checkpoint / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role[:1] + m.content }}{% endfor %}")
    qdqsel.llm.build(checkpoint, tmp_path / "out", context=CONTEXT, chunk=CHUNK, verify=False)
    user, system = words_of(checkpoint, {}).encode("us")
    assert Bundle.read(tmp_path / "out").first_tokens[:2] == [user, system]
    truth = float_logits(checkpoint, IDS[:3], first=system)
    got = Model(tmp_path / "out", on="cpu").logits([system, *IDS[:3]])
    assert np.linalg.norm(got - truth) < 0.06 * np.linalg.norm(truth)

    pytest.importorskip("onnxruntime_genai")
    qdqsel.llm.export(tmp_path / "out", tmp_path / "app", verify=False)
    job = {"turns": [[system, *IDS[:3]]], "context": CONTEXT, "messages": [{"content": "a"}], "has_template": False}
    found = checking._replayed(tmp_path / "app", job)
    truth = float_logits(checkpoint, [*IDS[:3], *found["answers"]], first=system)[-2:]
    assert np.linalg.norm(np.array(found["logits"])[:, :-1] - truth) < 0.06 * np.linalg.norm(truth)


def test_the_agreement_over_slices_is_that_of_the_whole_vocabulary():
    truth, noise = np.random.default_rng(0).normal(0, 3, (2, 200, 30))
    got, following = truth + noise / 2, np.arange(200) % 30
    slices = [slice_summary(truth[:, n : n + 15], got[:, n : n + 15], following - n) for n in (0, 15)]
    p, q = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (truth, got))
    perplexities = [np.exp(-np.log(each[range(200), following]).mean()) for each in (q, p)]
    top1, kl = np.mean(truth.argmax(1) == got.argmax(1)), (p * np.log(p / q)).sum(1).mean()
    assert agreement(np.array(slices)) == pytest.approx((top1, kl, 200, *perplexities))


def test_a_bundle_under_the_floor_is_built_with_a_wider_cache_or_else_refused(tmp_path, monkeypatch):
    checkpoint = write_checkpoint(tmp_path / "in", "qwen2", rope_theta=1e6)
    weights = load_file(checkpoint / "model.safetensors")
    for layer in range(2):
        weights[f"model.layers.{layer}.self_attn.k_proj.bias"][7::16] = 2000
        for name in "qv":
            weights[f"model.layers.{layer}.self_attn.{name}_proj.bias"][:] = 0
    weights["lm_head.weight"] *= 3
    save_file(weights, checkpoint / "model.safetensors")
    options = {"context": 8, "one_graph": True, "verify": False}
    with monkeypatch.context() as patched:
        patched.setitem(qdqsel.llm.quantizing._CACHE, "u16", qdqsel.llm.quantizing._CACHE["u8"])
        with pytest.raises(qdqsel.GateError, match="loses too much accuracy"):
            qdqsel.llm.build(checkpoint, tmp_path / "out", **options)
    assert [each.name for each in tmp_path.iterdir()] == ["in"]
    report = qdqsel.llm.build(checkpoint, tmp_path / "out", **options)["decode"]
    assert report.result.agreement["top1"] > 0.75
    assert any("So it is built with a u16 cache" in line for line in report.warnings)


def test_an_export_stops_at_the_checkpoints_stop_token(tmp_path):
    qdqsel.llm.export(STORED / "bundle-4", tmp_path / "app", verify=False)
    settings = json.loads((tmp_path / "app" / "genai_config.json").read_text("utf-8"))["model"]
    assert settings["eos_token_id"] == words_of(STORED / "bundle-4", {}).encode("</s>")
    assert "shared_memory" not in json.dumps(settings)


def test_an_export_on_a_device_asks_for_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(provider, "has_npu", lambda: True)
    qdqsel.llm.export(STORED / "bundle-4", tmp_path / "app", verify=False)
    assert '"enable_htp_shared_memory_allocator": "1"' in (tmp_path / "app" / "genai_config.json").read_text("utf-8")


def test_an_interrupted_build_goes_on_from_its_last_part_and_ends_alike(tmp_path, monkeypatch):
    checkpoint, quantize, asked, stops = write_checkpoint(tmp_path / "in"), Quantizer.block, [], [1, 2]
    monkeypatch.setattr(qdqsel.llm.memory, "_MOST_PART_WEIGHTS", 1)

    def build(name, **options):
        return qdqsel.llm.build(checkpoint, tmp_path / name, context=4, weights="int4", one_graph=True, **options)

    def interrupted(quantizer, number, lengths):
        if stops[:1] == [number]:
            raise KeyboardInterrupt(stops.pop(0))
        asked.append(number)
        return quantize(quantizer, number, lengths)

    whole = build("whole")
    monkeypatch.setattr(Quantizer, "block", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            build("out")
    assert not (tmp_path / "out").exists()
    (work,) = tmp_path.glob("out.*")
    saved, resumed = shutil.copytree(work, tmp_path / "saved"), build("out")
    assert (asked, work.exists()) == ([0, 1, 2], False)
    assert {name: each.to_json() for name, each in resumed.items()} == {n: r.to_json() for n, r in whole.items()}
    assert (tmp_path / "out" / "bundle.json").read_bytes() == (tmp_path / "whole" / "bundle.json").read_bytes()

    for damaged, options in ((True, {}), (False, {"kv_cache": "u16"})):  # neither may go on from those parts
        shutil.copytree(saved, work)
        if damaged:
            (work / "decode_qnn.bin").write_bytes(b"cut short")
        stops[:] = [0]
        with pytest.raises(KeyboardInterrupt):
            build("out", **options)
        assert not stops


def test_a_bundle_without_graphs_for_the_cpu_says_so(tmp_path):
    done = cli(
        "llm",
        "build",
        write_checkpoint(tmp_path / "in"),
        "-o",
        tmp_path / "out",
        "--context",
        4,
        "--no-cpu-graphs",
        "--no-verify",
    )
    assert re.search(r"Expect about \d+ min .* GB of memory, .* GB of disk", done.stderr)
    assert not list((tmp_path / "out").glob("*.qdq.*"))
    assert Model(tmp_path / "out").logits(IDS[:2]).shape == (2, 258)
    with pytest.raises(qdqsel.QdqselError, match="no graphs for the CPU"):
        Model(tmp_path / "out", on="cpu")


@pytest.mark.parametrize(
    ("micros", "said"),
    [
        ((1453, 1451, 1665, 3972), ["--chunk 128 would read long prompts 1.7 times", "--one-graph --chunk 32 .* 0.87"]),
        ((196, 230, 359, 1400), ["--one-graph --chunk 8"]),
        ((196, 240, 359, 1400), []),
    ],
)
def test_a_chunk_or_one_graph_is_recommended_only_where_it_pays(micros, said):
    rows = [{"tokens": tokens, "estimated_us": each} for tokens, each in zip((1, 8, 32, 128), micros)]
    lines = list(advice(rows, SimpleNamespace(chunk=32, one_graph=False, shared_weights=False)))
    assert all(itertools.starmap(re.search, zip(said, lines, strict=True)))


def chat_through_genai(folder, questions):
    """By the example, in a process that cannot import qdqsel."""
    script = "import runpy, sys; sys.modules['qdqsel'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
    command = [sys.executable, "-X", "utf8", "-c", script, ROOT / "examples" / "genai_chat.py", folder]
    done = subprocess.run(
        command, input="\n".join(questions), capture_output=True, encoding="utf-8", env=os.environ | {"CI": "1"}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_genai_gives_the_bundles_tokens_over_several_turns(built, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    exported = qdqsel.llm.export(built / "out", tmp_path / "app")
    assert exported.checked_on == "emulator"
    assert "gives other tokens" in exported.warnings[0]  # its Jinja takes m.role[0] for nothing
    job = {
        "turns": [[START, *IDS[:9]], IDS[9:14]],
        "context": CONTEXT,
        "messages": [{"content": "a"}],
        "has_template": False,
    }
    found = checking._replayed(tmp_path / "app", job)
    ids = [each for turn, answer in zip(job["turns"], found["answers"]) for each in (*turn, answer)][1:]
    truth = float_logits(built / "in", ids)[[8, 9, 14, 15]]
    assert np.linalg.norm(np.array(found["logits"])[:, :-1] - truth) < 0.06 * np.linalg.norm(truth)


def test_the_example_chats_without_qdqsel(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    assert qdqsel.llm.export(STORED / "bundle-3", tmp_path / "app") == ("emulator", [])
    answer = "".join(token.text for token in Model(STORED / "bundle-3").generate("hi", max_tokens=4))
    assert answer.strip()
    assert answer in chat_through_genai(tmp_path / "app", ["hi"])


def test_an_export_that_answers_otherwise_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime_genai")
    monkeypatch.setattr(stages, "rotation", lambda frequencies, positions: rotation(frequencies, positions + 1))
    with pytest.raises(qdqsel.GateError, match="logits differ"):
        qdqsel.llm.export(STORED / "bundle-3", tmp_path / "app")
    assert not list(tmp_path.iterdir())


def test_an_export_keeps_other_files_and_refuses_an_earlier_bundle(tmp_path):
    for _ in range(2):
        assert "not run" in qdqsel.llm.export(STORED / "bundle-3", tmp_path / "app", verify=False).warnings[0]
        (tmp_path / "app" / "notes.txt").write_text("mine", "utf-8")
    for bundle, output, message in (
        ("bundle-2", "new", "Build it again"),
        ("bundle-3", STORED / "bundle-3", "the input"),
    ):
        done = cli("llm", "export", STORED / bundle, "-o", tmp_path / output)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_a_head_in_slices_gives_the_same_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(qdqsel.llm.blocks, "_HEAD_WEIGHTS", 3000)
    monkeypatch.setattr(qdqsel.llm.memory, "_BINARY_OVER_WEIGHTS", 1e5)  # so that each block is a part
    assert len(qdqsel.llm.build(write_checkpoint(tmp_path / "in"), tmp_path / "out", context=CONTEXT, verify=False)) > 2
    got, truth = Model(tmp_path / "out").logits(IDS)[KEPT_ROWS], np.load(LOGITS)["llama"]
    assert np.linalg.norm(got - truth) < 0.06 * np.linalg.norm(truth)


def test_a_bundle_of_format_1_answers_as_it_did_when_it_was_built():
    model = Model(STORED / "bundle", on="cpu")
    answers = [
        [token.id for token in model.generate("hello", max_tokens=20, **options)]
        for options in ({}, {"temperature": 1, "top_p": 0.9, "seed": 3})
    ]
    assert answers == [
        [43, 89, 89, 89, 89, 89, 89, 89, 89, 89, 89, 89, 89, 89, 40, 40, 40, 40, 40, 40],
        [18, 78, 36, 256, 40, 5, 210, 125, 203, 43, 242, 36, 164, 33, 246, 98, 81, 128, 12, 113],
    ]


@pytest.mark.parametrize("name", ["bundle-2", "bundle-3", "bundle-4"])
def test_a_stored_bundle_still_opens(name):
    got, truth = Model(STORED / name).logits(IDS)[KEPT_ROWS], np.load(LOGITS)["llama"]
    assert np.linalg.norm(got - truth) < 0.06 * np.linalg.norm(truth)


def test_no_flipped_bit_in_a_bundles_index_loads(tmp_path):
    index = shutil.copytree(STORED / "bundle-4", tmp_path / "b") / "bundle.json"
    whole, right = index.read_bytes(), Bundle.read(index.parent)
    for place, bit in itertools.product(range(len(whole)), (1, 4)):
        index.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        with contextlib.suppress(qdqsel.QdqselError):
            assert Bundle.read(index.parent) == right  # as where the last digit of a float does not count


def test_shared_weights_are_gated_but_the_emulator_refuses_to_load_them(tmp_path):
    reports = qdqsel.llm.build(write_checkpoint(tmp_path / "in"), tmp_path / "out", context=16, share_weights=True)
    assert len(list((tmp_path / "out").glob("*.bin"))) == 1
    assert not any(each.result.verified for each in reports.values())  # only an exam verifies
    assert [each.gates[-1][:2] for each in reports.values()] == [("shared weights", True)] * 2
    assert "not been loaded back" in reports["decode"].warnings[0]
    with pytest.raises(qdqsel.QdqselError, match="cannot load shared weights"):
        Model(tmp_path / "out")


def test_the_shared_graphs_of_all_parts_have_different_names(tmp_path, monkeypatch):
    monkeypatch.setattr(qdqsel.llm.memory, "_MOST_PART_WEIGHTS", 1)
    qdqsel.llm.build(write_checkpoint(tmp_path / "in"), tmp_path / "out", context=4, share_weights=True, verify=False)
    nodes = [node for file in (tmp_path / "out").glob("*.onnx") for node in onnx.load(file).graph.node]
    assert len({node.name for node in nodes if node.op_type == "EPContext"}) == 6


def test_shared_weights_that_change_an_answer_are_refused(tmp_path, monkeypatch):
    def with_other_tokens(context, model, feeds):
        return Sharer(context, model, [feed | {"x_0": feed["x_0"][::-1]} for feed in feeds])

    monkeypatch.setattr(qdqsel.llm.parts, "Sharer", with_other_tokens)
    with pytest.raises(qdqsel.GateError, match="cannot share their weights: the output"):
        qdqsel.llm.build(write_checkpoint(tmp_path / "in"), tmp_path / "out", context=16, share_weights=True)
    assert [file.name for file in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"hidden_act": "gelu"}, {"rope_scaling": {"rope_type": "yarn"}}]
)
def test_what_is_unsupported_is_refused_by_name(tmp_path, change):
    with pytest.raises(qdqsel.QdqselError, match=r"gpt2|gelu|yarn"):
        qdqsel.llm.build(write_checkpoint(tmp_path / "in", **change), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", VARIANTS)
def test_the_float_graphs_match_transformers(tmp_path, name):
    family, changes = VARIANTS[name]
    folder, truth = write_checkpoint(tmp_path, family, **changes), np.load(LOGITS)[name]
    for tokens in (CHUNK, 1):
        np.testing.assert_allclose(float_logits(folder, IDS, tokens)[KEPT_ROWS], truth, atol=1e-4)


def test_no_row_of_calibration_repeats_the_first_token_straight_after_it(tmp_path):
    source = Checkpoint(write_checkpoint(tmp_path / "in", "llama"), CONTEXT)
    words = words_of(source.folder, chat_settings(source))
    first = words.encode("e")[-1]
    rows = np.vstack(token_rows(words, read_passages(None), source.config, [first], 8))
    assert first in rows[:, 1]
    assert first not in rows[:, 0]


@pytest.mark.parametrize(("appended", "position", "seen"), [(3, 3, [1, 2]), (7, 3, [1, 2]), (8, 1, []), (12, 1, [])])
def test_the_cache_rewinds_only_as_long_as_the_ring_has_lost_nothing(appended, position, seen):
    config = SimpleNamespace(layers=1, kv_heads=1, heads=1, head_dim=1, views=[("", [1.0], 99)])

    def token(number):
        return dict.fromkeys(new_names(0), np.full((1, 1, 1), number, np.float32))

    cache = KVCache(token(0), config, slots=8)
    for number in range(1, appended + 1):
        cache.append(token(number), 1)
    cache.rewind(3)
    feed = cache.feed(1)
    visible = feed[past_names(0)[0]].ravel()[feed["mask"][0, :8] == 0]
    assert (cache.position, sorted(visible)) == (position, [0, *seen])
