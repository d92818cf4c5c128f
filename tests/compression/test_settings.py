import codecs

import pytest

import ucm
from tests.support.models import tiny_model
from ucm.compression import Compress
from ucm.compression.spelling import PRESETS
from ucm.connectors.hf import Runner


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("expected_atention", "did you mean 'expected-attention'"),
        ("keydiff,ratio=1", "from 0 to below 1"),
        ("keydiff,ratio=nan", "from 0 to below 1"),
        ("keydiff,ration=0.5", "did you mean 'ratio'"),
        ("keydiff,half", "not NAME=VALUE"),
        ("keydiff,quantize=int4", "the choices|The choices"),
        ("int8,ratio=0.5", "needs a method"),
        ("kvzip,max_tokens=500", "takes no cap"),
        ("sage-kv,heads=adaptive", "same budget"),
        ("h2o,layers=global", "one scale"),
        ("h2o,layers=[0.5,0.5],ratio=0.5", "not both"),
        ("h2o,layers=[0.5,0.5]", "must have 3 ratios"),
        ("h2o,interval=8", "needs max_tokens"),
        ("fd-kvc,alpha=2", "from 0 to 1"),
        ("fd-kvc,max_tokens=60", "always keeps 36"),
        ("expected-attention,max_bytes=1kB", "raise the cap"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(open_store, text, hint):
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        Runner(tiny_model(), open_store(host_size="1MiB"), compress=Compress.parse(text))


@pytest.mark.parametrize(
    "text", [*PRESETS, "none", "fp8", "h2o,layers=[0.5,[0.1,0.2]]", "expected-attention,through_output=true"]
)
def test_a_setting_reads_back_from_its_text(text):
    assert Compress.parse(str(setting := Compress.parse(text))) == setting


def test_a_file_gives_each_model_its_setting(tmp_path):
    text = '["Qwen/*"]\npreset = "reasoning"\nmax_tokens = "8192"\n\n["*llama*"]\nmethod = "h2o"\nsinks = 4\n'
    (path := tmp_path / "compress.toml").write_bytes(
        codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le")
    )
    found = [Compress.from_file(path, model) for model in ("Qwen/Qwen3-8B", "meta/Llama-3", "gpt2")]
    assert found == [Compress("expected-attention", max_tokens=8192), Compress("h2o", options={"sinks": 4}), None]
    path.write_text('["other"]\nmethod = "h3o"')
    with pytest.raises(ucm.InvalidArgumentError, match=r"compress\.toml.*did you mean 'h2o'"):
        Compress.from_file(path, "gpt2")
