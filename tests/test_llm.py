import shutil

import numpy as np
import pytest
from support import cli
from tiny_llm import IDS, KEPT_ROWS, LOGITS, START, VARIANTS, write_checkpoint

import qdqsel
from qdqsel.llm import Model
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.decoding import process_prompt
from qdqsel.llm.reference import first_token_cache, float_graph
from qdqsel.llm.text import Text

CONTEXT, CHUNK = 32, 8


def float_logits(folder, ids, tokens=CHUNK, context=64):
    with float_graph(Checkpoint(folder), tokens, context) as graph:
        cache = KVCache(first_token_cache(graph, START, context), context)
        return np.vstack(list(process_prompt(graph, None, cache, ids)))


@pytest.fixture(scope="module", params=[("llama", "u16"), ("qwen3", "u8")], ids=str)
def built(request, tmp_path_factory):
    folder, (family, kv_cache) = tmp_path_factory.mktemp("llm"), request.param
    reports = qdqsel.llm.build(
        write_checkpoint(folder / "in", family), folder / "out", context=CONTEXT, chunk=CHUNK, kv_cache=kv_cache
    )
    assert [
        (each.result["partitions"], each.result["cpu_nodes"], each.result["float_ops"]) for each in reports.values()
    ] == [(1, 0, 0)] * 2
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


@pytest.mark.parametrize(("prompt", "message"), [(" ", "empty"), ("x" * CONTEXT, "larger --context")])
def test_an_empty_or_overlong_prompt_is_refused(built, prompt, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.llm.generate(built / "out", prompt)


@pytest.mark.parametrize("name", ["decode_qnn.bin", "embeddings.npy"])
def test_an_altered_bundle_is_refused(built, tmp_path, name):
    copy = shutil.copytree(built / "out", tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-1] + b"?")
    with pytest.raises(qdqsel.QdqselError, match="altered"):
        qdqsel.llm.generate(copy, "hi")


def test_characters_of_several_bytes_are_never_split(built):
    text = Text(built / "out" / "tokenizer.json", {})
    ids = text.encode("é😀")
    assert [text.decode(ids[:n], finished=False) for n in range(1, 7)] == ["", "é", "é", "é", "é", "é😀"]


def test_the_window_slides_past_all_but_the_first_token():
    cache = KVCache({"value_0": np.zeros((1, 1, 1))}, context=4)
    for token in range(1, 8):
        cache.append({"value_0": np.full((1, 1, 1), token)}, 1)
    assert (cache.feed(1)["past_value_0"].ravel().tolist(), cache.position) == ([0, 6, 7], 8)


def test_shared_weights_make_one_binary_that_the_emulator_refuses(tmp_path):
    qdqsel.llm.build(write_checkpoint(tmp_path / "in"), tmp_path / "out", context=16, share_weights=True, verify=False)
    assert len(list((tmp_path / "out").glob("*.bin"))) == 1
    with pytest.raises(qdqsel.QdqselError, match="cannot load shared weights"):
        Model(tmp_path / "out")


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
