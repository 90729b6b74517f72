"""`examples/generate.py` as a user meets it: with SmolLM2's real weights, behind a mirror, and with bad input."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants, get_session, hf_hub_url
from tokenizers import Tokenizer, models, pre_tokenizers

import checkpoint
import generate as command
from batching import generate

PROMPTS = [
    "Hi",
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Summarise this. " + "The harbour froze in January, so the ferry stayed in port and the mail went by sledge. " * 3,
]
NEW_TOKENS = 20


def hub_is_reachable():
    """Asked without the example's code, so that no fault of ours can pass for a missing network."""
    try:
        return get_session().head(hf_hub_url(command.DEFAULT_MODEL, "config.json"), timeout=30).status_code < 500
    except Exception:
        return False


@pytest.fixture(scope="module")
def folder():
    try:
        return checkpoint.locate(command.DEFAULT_MODEL, weights=True)
    except ValueError:
        if hub_is_reachable():
            raise
        pytest.skip(f"the hub is out of reach, and {command.DEFAULT_MODEL} is not cached")


@pytest.fixture
def tiny(tmp_path):
    """A checkpoint that needs no hub. Its tokens are the words t0 to t63, and it has no chat template."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=64, max_position_embeddings=16, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({f"t{index}": index for index in range(64)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


def test_smollm2_gives_the_greedy_tokens_of_transformers(folder, reference_kernels):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    padded = theirs.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[:, -NEW_TOKENS:].tolist()
    expected = [ids[: ids.index(2) + 1] if 2 in ids else ids for ids in padded]

    prompts = [command.encode(tokenizer, theirs.config, prompt, chat=True) for prompt in PROMPTS]
    model = checkpoint.load(folder, torch.float32, torch.device("cpu"))
    assert generate(model, prompts, NEW_TOKENS, checkpoint.read_stop_ids(folder)) == expected
    assert len({len(prompt) for prompt in prompts}) == len(PROMPTS)
    assert min(map(len, expected)) < NEW_TOKENS == max(map(len, expected))  # some stop early, and some do not


def test_the_command_answers_a_question(folder, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    arguments = [sys.executable, command.__file__, "What is the capital of France?", "--max-new-tokens", "8"]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The capital of France is Paris.")


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_the_benchmark_beside_transformers_fails_on_wrong_logits(tiny, capsys, monkeypatch, reference_kernels, factor):
    monkeypatch.syspath_prepend(os.path.join(os.path.dirname(__file__), "..", "benchmarks"))
    import real_weights

    right = real_weights.our_logits
    monkeypatch.setattr(real_weights, "our_logits", lambda *args: factor * right(*args))
    assert real_weights.main(["t5 t6", "--model", str(tiny), "--device", "cpu", "--new-tokens", "3"]) == (factor != 1)
    assert "torch_mha_decode" in (text := capsys.readouterr().out) and text.count(" of 3 |") == 2


def printed(capsys, model, *arguments):
    command.main(["--model", str(model), "--device", "cpu", "--max-new-tokens", "5", *arguments])
    return capsys.readouterr().out


def test_a_raw_prompt_is_continued_and_a_chat_is_answered(tiny, capsys, reference_kernels):
    raw, wrapped = printed(capsys, tiny, "t5 t6").split(), printed(capsys, tiny, "t1 t5 t6 t9").split()
    assert raw[:2] == ["t5", "t6"] and len(raw) == 7
    (tiny / "chat_template.jinja").write_text("t1 {{ messages[0].content }}{{ ' t9' if add_generation_prompt }}")
    assert printed(capsys, tiny, "t5 t6").split() == wrapped[4:]
    assert printed(capsys, tiny, "t5 t6", "--raw").split() == raw


def test_each_prompt_of_a_batch_is_printed_above_its_text(tiny, capsys, reference_kernels):
    first, second = printed(capsys, tiny, "t5 t6"), printed(capsys, tiny, "t7")
    assert printed(capsys, tiny, "t5 t6", "t7") == f"> t5 t6\n{first}\n> t7\n{second}\n"


def test_the_flags_reach_the_engine(tiny, capsys, monkeypatch, reference_kernels):
    calls = []
    monkeypatch.setattr(command, "generate", lambda *arguments: calls.append(arguments) or generate(*arguments))
    printed(capsys, tiny, "t5", "--seed", "3")
    flags = "--dtype float16 --quant fp8 --top-k 4 --top-p 0.9 --min-p 0.1 --seed 3"
    printed(capsys, tiny, "t5", *flags.split())
    (plain, *_, greedy), (quantized, *_, sampling) = calls
    assert (plain.head.dtype, plain.layers[0].down.weight.dtype, greedy) == (torch.float32, torch.float32, None)
    assert (quantized.head.dtype, quantized.layers[0].down.weight.dtype) == (torch.float16, torch.float8_e4m3fn)
    assert sampling == command.Sampling(temperature=1.0, top_k=4, top_p=0.9, min_p=0.1, seed=3)


def refusal(capsys, model, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        printed(capsys, model, *arguments)
    out, error = capsys.readouterr()
    assert stop.value.code == 2 and not out and error.count("\n") == 1
    return error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: PROMPT"),
        (["t1", " "], "a prompt is empty"),
        (["t1 " * 16], "a prompt of 16 tokens leaves no room in the model's context of 16"),
        (["t1 \udcff"], "can't encode"),
        (["t1", "--max-new-tokens", "0"], "--max-new-tokens: must be finite and at least 1"),
        (["t1", "--top-k", "2.5"], "--top-k: invalid int value"),
        (["t1", "--top-p", "1.5"], "--top-p: must be finite and between 0 and 1"),
        (["t1", "--temperature", "nan"], "--temperature: must be finite"),
        (["t1", "--quant", "int4"], "--quant: invalid choice"),
        (["t1", "--device", "cuda:99"], "--device cuda:99 is not available"),
    ],
)
def test_bad_arguments_get_one_line(tiny, capsys, arguments, message):
    assert message in refusal(capsys, tiny, *arguments)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "config.json"),
        ("config.json", "{", "config.json"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ("model.safetensors", None, "model.safetensors"),
        ("model.safetensors", "cut short", "model.safetensors"),
        ("model.safetensors.index.json", "[]", "has no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"lm_head.weight": 1}}', "has no weight_map"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_broken_checkpoint_gets_one_line(tiny, capsys, name, content, message):
    (tiny / name).unlink(missing_ok=True)
    if content is not None:
        (tiny / name).write_text(content)
    assert message in refusal(capsys, tiny, "t1")


def test_a_missing_folder_gets_one_line(tmp_path, capsys):
    assert "absent' is no folder" in refusal(capsys, tmp_path / "absent", "t1")


class Mirror(BaseHTTPRequestHandler):
    """Serves the server's `folder` as the model acme/tiny, file by file. It has no API, and so no listing."""

    COMMIT = "c0ffee00" * 5

    def do_HEAD(self):
        server = self.server
        server.asked.append(self.path)
        place, _, name = self.path.rpartition("/")
        if server.is_down:
            return
        file = server.folder / name
        found = place in (f"/acme/tiny/resolve/{revision}" for revision in ("main", self.COMMIT)) and file.is_file()
        content = file.read_bytes() if found else b""
        status, headers = 200, {"X-Repo-Commit": self.COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        if not found or name in server.failures:
            status, headers = server.failures.get(name, server.absent)
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tiny, tmp_path_factory, monkeypatch):
    """`tiny`, with a chat template, behind a mirror on this machine. The model cache is empty."""
    (tiny / "chat_template.jinja").write_text("t1 {{ messages[0].content }} t9")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        vars(server).update(folder=tiny, asked=[], absent=(404, {}), failures={}, is_down=False)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def shard(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="50KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 1
    return shards


@pytest.mark.parametrize(
    ("sharded", "absent"),
    [(False, (404, {})), (True, (404, {})), (False, (403, {})), (True, (404, {"X-Error-Code": "EntryNotFound"}))],
    ids=["one file", "shards", "a store's 403", "the hub's own 404"],
)
def test_a_mirror_without_a_listing_serves_a_model(tiny, mirror, capsys, reference_kernels, sharded, absent):
    mirror.absent, expected = absent, printed(capsys, tiny, "t5 t6")
    if sharded:
        shard(tiny)
    assert printed(capsys, "acme/tiny", "t5 t6") == expected
    assert {path.name for path in checkpoint.locate("acme/tiny").iterdir()} == {path.name for path in tiny.iterdir()}


@pytest.mark.parametrize("switched_off", [False, True])
def test_a_cached_model_needs_no_hub(mirror, capsys, monkeypatch, reference_kernels, switched_off):
    expected = printed(capsys, "acme/tiny", "t5 t6")
    mirror.is_down, mirror.asked = True, []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", switched_off)
    assert printed(capsys, "acme/tiny", "t5 t6") == expected
    assert set(mirror.asked) <= {"/acme/tiny/resolve/main/config.json"}


def test_a_refusal_fetches_no_weights(mirror, capsys):
    assert "a prompt is empty" in refusal(capsys, "acme/tiny", " ")
    assert not [path for path in mirror.asked if path.endswith(".safetensors")]
    mirror.is_down = True
    assert "model.safetensors could not be fetched from the hub: the cache lacks" in refusal(capsys, "acme/tiny", "t1")


def test_what_a_mirror_fails_to_serve_is_named(tiny, mirror, capsys):
    message = "its {} could not be fetched from the hub: it answered HTTP {}".format
    assert message("config.json", 404) in refusal(capsys, "acme/other", "t1")
    # Taking this for a model without a template would change the answer.
    mirror.failures = {"chat_template.jinja": (400, {})}
    assert message("chat_template.jinja", 400) in refusal(capsys, "acme/tiny", "t1")
    mirror.failures, lost = {}, shard(tiny)[-1]
    lost.unlink()
    assert message(lost.name, 404) in refusal(capsys, "acme/tiny", "t1")
