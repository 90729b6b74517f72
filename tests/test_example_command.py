"""`examples/generate.py` as a user meets it: with SmolLM2's real weights, and with bad input."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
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


@pytest.fixture
def folder():
    try:
        return checkpoint.locate(command.DEFAULT_MODEL, weights=True)
    except ValueError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip(f"the hub is out of reach, and {command.DEFAULT_MODEL} is not cached")
        raise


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
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_broken_checkpoint_gets_one_line(tiny, capsys, name, content, message):
    (tiny / name).unlink()
    if content is not None:
        (tiny / name).write_text(content)
    assert message in refusal(capsys, tiny, "t1")


def test_a_missing_folder_gets_one_line(tmp_path, capsys):
    assert "absent' is no folder" in refusal(capsys, tmp_path / "absent", "t1")
