"""`tskernel serve` as the `openai` client meets it, on a small random model with a tokenizer of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenspeed_kernel.cli import main

PROMPTS = ["w5 w6 w7", "w9", "w20 w21 w22 w23 w24 w25", "w40 w41"]


def to_int8(model):
    """The entries of a compressed-tensors checkpoint. The model is left with the weights that they stand for."""
    entries = model.state_dict()
    for name in [name for name in entries if name.endswith("_proj.weight")]:
        scales = entries[f"{name}_scale"] = entries[name].abs().amax(1, keepdim=True) / 127
        codes = (entries[name] / scales).round()
        entries[name].copy_(codes * scales)
        entries[name] = codes.to(torch.int8)
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    settings = {"format": "int-quantized", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    model.config.quantization_config = {"quant_method": "compressed-tensors", **settings}
    return entries


@pytest.fixture(scope="module", params=["floats", "int8"])
def checkpoint(request, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = build("llama", hidden_size=256, max_position_embeddings=32768, eos_token_id=1)
    model.lm_head.weight.data[:2] = 0  # so that no answer ends by itself
    model.save_pretrained(folder, state_dict=to_int8(model) if request.param == "int8" else None)
    vocabulary = {"<pad>": 0, "<end>": 1} | {f"w{index}": index for index in range(2, 96)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return str(folder), model, tokenizer


@pytest.fixture(scope="module", params=[[], ["--continuous-batching"]], ids=["sequential", "continuous"])
def server(request, checkpoint, tmp_path_factory):
    openai = pytest.importorskip("openai")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    command = [sys.executable, "-m", "tokenspeed_kernel.cli", "serve", checkpoint[0], "--host", "127.0.0.1"]
    command += ["--port", str(port), "--dtype", "bf16" if torch.cuda.is_available() else "fp32", *request.param]
    command += ["--cache-memory", "0.02"] if request.param else []
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment | {"HF_HUB_OFFLINE": "1"}, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        yield openai.OpenAI(base_url=url, api_key="none", timeout=120, max_retries=0, http_client=direct), log
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        finally:
            process.kill()
            print(log.read_text())


def ask(server, checkpoint, prompt, tokens=8, **options):
    messages = [{"role": "user", "content": prompt}]
    create = server[0].chat.completions.create
    return create(model=checkpoint[0], messages=messages, max_tokens=tokens, temperature=0, **options)


def assert_greedy(checkpoint, prompt, answer):
    """Each token is eager transformers' best, or in bf16 all but tied with it."""
    _, model, tokenizer = checkpoint
    ids = tokenizer.encode(f"{prompt} {answer}")
    assert len(ids) == len(prompt.split()) + 8, answer
    logits = model(torch.tensor([ids])).logits[0, -9:-1]
    gaps = logits.amax(1) - logits[range(8), ids[-8:]]
    assert gaps.max() <= (0.15 if torch.cuda.is_available() else 1e-4)


@pytest.mark.slow
def test_an_answer_streams_from_the_optimized_model(server, checkpoint):
    chunks = [
        chunk.choices[0].delta.content for chunk in ask(server, checkpoint, PROMPTS[0], stream=True) if chunk.choices
    ]
    pieces = [chunk for chunk in chunks if chunk]
    assert len(pieces) > 1
    assert_greedy(checkpoint, PROMPTS[0], "".join(pieces))
    log = server[1].read_text()
    assert "fused attention" in log and "generate takes the fast loop" in log
    assert "transformers' own attention" not in log
    assert ("INT8 GEMM" in log) == hasattr(checkpoint[1].config, "quantization_config")


@pytest.mark.slow
def test_concurrent_requests_each_get_their_own_answer(server, checkpoint):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        answers = list(pool.map(lambda prompt: ask(server, checkpoint, prompt), PROMPTS))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy(checkpoint, prompt, answer.choices[0].message.content)


@pytest.mark.slow
def test_a_client_that_disconnects_leaves_the_server_working(server, checkpoint):
    with ask(server, checkpoint, PROMPTS[1], tokens=30000, stream=True) as stream:
        assert len([next(stream) for _ in range(3)]) == 3
    assert_greedy(checkpoint, PROMPTS[2], ask(server, checkpoint, PROMPTS[2]).choices[0].message.content)


def test_the_command_serves_on_localhost_and_refuses_bad_options(monkeypatch, capsys):
    from tokenspeed_kernel.integrations.transformers import serving

    started = []
    monkeypatch.setattr(serving.Serve, "__init__", lambda _, **options: started.append(options))
    assert main(["serve", "some/model"]) == 0
    assert (started[0]["force_model"], started[0]["host"], started[0]["port"]) == ("some/model", "localhost", 8000)
    assert "trust_remote_code" not in started[0]
    for options in ["--port", "70000"], ["--cache-memory", "0.5"], ["--cache-memory", "2", "--continuous-batching"]:
        assert main(["serve", "some/model", *options]) == 2
        assert f"error: {options[0]}" in capsys.readouterr().err
    assert main(["serve", "./no/such/model"]) == 2
    assert "folder ./no/such/model does not exist" in capsys.readouterr().err
