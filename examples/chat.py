"""A chat through transformers' own generate(). Each turn loads the turns before it."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import ucm
from ucm.connectors.hf import Runner

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
messages = []

with ucm.open(host_size="256MiB") as store:
    runner = Runner(model, store)
    for question in ("What is the capital of France?", "Which river runs through it?"):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with runner.cache(inputs.input_ids) as cache:  # older transformers call this argument past_key_values
            output = model.generate(**inputs, cache=cache, max_new_tokens=16)
        length = inputs.input_ids.shape[1]
        answer = tokenizer.decode(output[0, length:], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(f"{answer} [reused {cache.reused_tokens} of {length} tokens]")
