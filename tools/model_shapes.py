"""Keeps the planner's reading of model configs in step with the installed transformers.

python tools/model_shapes.py defaults            writes ucm/planner/models/defaults.json
python tools/model_shapes.py check [NAME]...     compares with real caches: model types or config files, or all types
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ucm.base.errors import InvalidArgumentError
from ucm.planner import models
from ucm.planner.models.source import shape_of

PACKAGE = Path(models.__file__).parent
GENERATIVE = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
LENGTHS = (1, 1 << 20)
PROBE_TOKENS = 3
WEIGHT_TOLERANCE = 0.05


def write_defaults():
    # Only fields that the planner names can matter to it.
    wanted = {word for path in PACKAGE.glob("*.py") for word in re.findall(r"\w+", path.read_text())}
    wanted |= {f"swa_{word}" for word in wanted}
    facts = {"decoders": {}, "text_types": {}, "text_defaults": {}}
    for model_type in sorted(CONFIG_MAPPING.keys()):
        config_class, text = CONFIG_MAPPING[model_type], None
        if {"text_config", "thinker_config"} & set(config_class.sub_configs):
            with contextlib.suppress(Exception):  # some cannot be made without arguments, or without other packages
                text = config_class().get_text_config()
        if text is not None and text.model_type not in ("", model_type):
            if model_type not in GENERATIVE and not (text.model_type in GENERATIVE or hasattr(text, "use_cache")):
                continue
            facts["text_types"][model_type] = text.model_type
            facts["decoders"][text.model_type] = declared_defaults(type(text), wanted)
            if own := wrapper_defaults(config_class, text.model_type, facts["decoders"][text.model_type]):
                facts["text_defaults"][model_type] = own
        elif model_type in GENERATIVE:
            facts["decoders"][model_type] = declared_defaults(config_class, wanted)
    others = sorted(set(CONFIG_MAPPING.keys()) - {*facts["decoders"], *facts["text_types"]})
    sections = [f'"transformers": "{transformers.__version__}"']
    for name, entries in facts.items():
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
        sections.append(f'"{name}": {{\n{lines}\n}}')
    sections.append(f'"others": {json.dumps(others)}')
    (PACKAGE / "defaults.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def declared_defaults(config_class, wanted):
    defaults = {field.name: field.default for field in dataclasses.fields(config_class) if field.name in wanted}
    # Decoders such as GPT-NeoX declare the field and ignore it.
    if config_class.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        defaults.pop("is_decoder", None)
    return {name: value for name, value in defaults.items() if isinstance(value, int | str | tuple | list)}


def wrapper_defaults(config_class, text_type, declared):
    """The values that a wrapper puts in place of those of its text model's class."""
    try:
        text = config_class(text_config={"model_type": text_type}).get_text_config().to_dict()
    except Exception:
        return {}
    heads, plain = text.get("num_attention_heads", 1), CONFIG_MAPPING[text_type]().to_dict()
    usual = {"head_dim": text.get("hidden_size", 0) // heads, "num_key_value_heads": heads}
    usual |= {name: plain.get(name) for name in declared}
    return {name: text[name] for name in usual if text.get(name) not in (usual[name], None)}


def text_config(fields):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()


def build(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    model_class = getattr(module, type(config).__name__.replace("Config", "Model"))
    return model_class._from_config(config, dtype=torch.bfloat16)  # noqa: SLF001


@functools.cache
def measure(config_json):
    """The KV bytes at each of LENGTHS and the parameters, from a forward pass on the meta device."""
    config = text_config(json.loads(config_json))
    with torch.device("meta"), torch.no_grad():
        model = build(config).eval()
        cache = model(input_ids=torch.zeros(1, PROBE_TOKENS, dtype=torch.long), use_cache=True).past_key_values
    sizes = [0] * len(LENGTHS)
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if getattr(layer, "keys", None) is not None:
            token_bytes = 2 * (layer.keys.numel() + layer.values.numel()) // PROBE_TOKENS
            for i, tokens in enumerate(LENGTHS):
                sizes[i] += token_bytes * min(tokens, getattr(layer, "sliding_window", None) or tokens)
    return sizes, sum(parameter.numel() for parameter in model.parameters()) if model.can_generate() else None


def forms(model_type):
    """A config as it is saved today, without the fields that its class derives, and nested with no field at all."""
    config = CONFIG_MAPPING[model_type]()
    text = config.get_text_config()
    yield "saved", json.loads(config.to_json_string())
    derived = {field.name for field in dataclasses.fields(text) if field.default is None} | {"per_layer_config"}
    yield "bare", {name: value for name, value in json.loads(text.to_json_string()).items() if name not in derived}
    yield "nested", {"model_type": "llava", "text_config": {"model_type": text.model_type}}


def compare(fields):
    try:
        shape = shape_of(fields, "")
    except InvalidArgumentError as error:
        return "refused", str(error)
    sizes = [shape.live_bytes(tokens) for tokens in LENGTHS]
    try:
        config = text_config(fields)
        config.name_or_path = ""
        vars(config).pop("quantization_config", None)
        expected, parameters = measure(config.to_json_string())
    except Exception as error:  # some classes have defaults that do not run, and some need real data
        return "not run", f"{sizes}; {error!r:.100}"
    if shape.model_type == "gpt_neo":  # its cache keeps the tokens that have left the window
        sizes = [shape.stored_bytes_per_token() * tokens for tokens in LENGTHS]
    if shape.model_type == "deepseek_v4":  # the probe sees the window twice, and no pooled entries
        windows = [(cache, layers) for cache, layers in shape.caches.items() if cache.window]
        sizes = [
            sum(4 * n * cache.held_entries(tokens) * cache.latent_dim for cache, n in windows) for tokens in LENGTHS
        ]
    if sizes != expected:
        return "WRONG", f"{sizes}, not {expected}"
    if parameters and shape.parameters and abs(shape.parameters / parameters - 1) > WEIGHT_TOLERANCE:
        return "WRONG WEIGHTS", f"{shape.parameters:,}, not {parameters:,}"
    return "exact", ""


def check(names):
    verdicts = Counter()
    for name in names:
        try:
            cases = [("file", json.loads(Path(name).read_text()))] if name.endswith(".json") else list(forms(name))
        except Exception as error:
            print(f"{name}: no config: {error!r:.100}")
            continue
        for form, fields in cases:
            verdict, detail = compare(fields)
            verdicts[verdict] += 1
            if detail:
                print(f"{name} ({form}): {verdict}: {detail}", flush=True)
    print(dict(verdicts))
    return any(verdict.startswith("WRONG") for verdict in verdicts)


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["defaults"]:
            write_defaults()
        case ["check", *names]:
            sys.exit(check(names or GENERATIVE))
        case _:
            sys.exit(__doc__)
