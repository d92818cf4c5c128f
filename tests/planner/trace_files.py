"""Small traces and models, and the planner's commands run in this process."""

import json

from click.testing import CliRunner

from ucm.cli.plan import plan
from ucm.cli.simulate import simulate

# 2 layers x 2 KV heads x (64 + 64) x 2 bytes is 1 KiB a token.
SMALL_MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 1_000_000,
}


def request(timestamp, ids, tokens=None, **others):
    length = 512 * len(ids) if tokens is None else tokens
    return {"timestamp": timestamp, "input_length": length, "output_length": 7, "hash_ids": ids, **others}


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_lines(path, records):
    path.write_text(json_lines(records))
    return str(path)


def invoke(name, *arguments, status=0):
    command = {"plan": plan, "simulate": simulate}[name]
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def invoke_json(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)
