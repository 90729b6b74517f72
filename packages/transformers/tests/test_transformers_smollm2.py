"""SmolLM2's real weights, with its tokenizer."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers

from tokenspeed_kernel.integrations.transformers import optimize, report

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Count from one to ten, in words, with commas."]


@pytest.fixture(scope="module")
def loaded():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"could not download {MODEL}: {type(error).__name__}")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return model, optimize(copy.deepcopy(model)), tokenizer, inputs


@pytest.mark.parametrize("stop_strings", [None, ["France", ","]])
def test_a_padded_batch_gets_the_same_answers(loaded, stop_strings):
    theirs, ours, tokenizer, inputs = loaded
    arguments = {**inputs, "max_new_tokens": 12, "stop_strings": stop_strings, "tokenizer": tokenizer}
    ids = ours.generate(**arguments)
    assert ids.tolist() == theirs.generate(**arguments).tolist()
    assert ("Paris" in tokenizer.decode(ids[0])) == (stop_strings is None)
    assert report(ours).last_fallback is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_readmes_first_example_answers(loaded, device, capsys):
    readme, variables = (Path(__file__).parents[3] / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1].replace('"cuda"', repr(device)), variables)
    assert "The capital of France is Paris" in capsys.readouterr().out
    assert report(variables["model"]).last_fallback is None


def test_a_pipeline_and_generate_batch_answer_alike(loaded):
    _, ours, tokenizer, inputs = loaded
    pipeline = transformers.pipeline("text-generation", ours, tokenizer=tokenizer, device="cpu")
    (chat,) = pipeline([{"role": "user", "content": QUESTIONS[0]}], max_new_tokens=12, do_sample=False)
    assert report(ours).last_fallback is None
    config = transformers.GenerationConfig(max_new_tokens=12, eos_token_id=tokenizer.eos_token_id)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    prompt = inputs["input_ids"][0, inputs["attention_mask"][0].bool()].tolist()
    (result,) = ours.generate_batch([prompt], config, batching, progress_bar=False).values()
    answer = tokenizer.decode(result.generated_tokens, skip_special_tokens=True)
    assert answer == chat["generated_text"][-1]["content"] == "The capital of France is Paris."
