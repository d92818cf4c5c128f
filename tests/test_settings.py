import re
from dataclasses import fields

import pytest

import ucm
from tests.support.faults import ROOT, run_python
from ucm.base.settings import Settings, read_settings
from ucm.base.sizes import parse_size


@pytest.mark.parametrize(
    ("given", "size_bytes"),
    [
        (5, 5),
        ("5", 5),
        ("8GiB", 8 << 30),
        ("8gi", 8 << 30),
        (" 1.5 TB ", 15 * 10**11),
        ("2M", 2 * 10**6),
        (1e9, 10**9),
    ],
)
def test_sizes(given, size_bytes):
    assert parse_size("size", given) == size_bytes


@pytest.mark.parametrize(
    "given",
    [
        -1,
        "-1GiB",
        "lots",
        "1,5 GB",
        "",
        0.5,
        True,
        float("nan"),
        float("inf"),
        pytest.param(10**400, id="huge"),
    ],
)
def test_a_bad_size_names_its_setting(given, folder):
    with pytest.raises(ucm.InvalidArgumentError, match="host_size"):
        ucm.open(host_size=given, disk_path=folder, disk_size="8MiB")
    assert not folder.exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "no tier"),
        ({"host_sise": 1}, "did you mean 'host_size'"),
        ({"disk_size": "1GiB"}, "disk_path"),
        ({"host_size": "1MiB", "policy": "mru"}, "policy"),
        ({"host_size": "1MiB", "load_timeout_s": 0}, "load_timeout_s"),
        ({"host_size": "1MiB", "lookahead_layers": -1}, "lookahead_layers"),
        ({"host_size": "900TiB"}, "memory is available"),
        ({"disk_size": "1KiB", "disk_path": "a"}, "at least 1 MiB"),
        ({"disk_size": "1GiB", "disk_path": ["a", "a/b"]}, "inside it"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        ucm.open(**settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", [0.25, "0.25", "250ms", " 250 MS ", "0.25s", ".25 s"])
def test_a_time_may_have_a_unit(given):
    assert read_settings({"load_timeout_s": given}).load_timeout_s == 0.25


@pytest.mark.parametrize("given", ["ms", "s", "", "1m", "1ss", "-1ms", "nan", "86401", True, [1]])
def test_a_bad_time_names_its_setting(given):
    with pytest.raises(ucm.InvalidArgumentError, match="idle_exit_s must be seconds"):
        read_settings({"idle_exit_s": given})


def test_keywords_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "ucm.toml").write_text("gpu_size = 1\nhost_size = 1\ndisk_size = 1\n")
    monkeypatch.setenv("UCM_HOST_SIZE", "2")
    monkeypatch.setenv("UCM_DISK_SIZE", "2")
    settings = read_settings({"disk_size": 3}, config)
    assert (settings.gpu_size, settings.host_size, settings.disk_size) == (1, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = f'# größe{newline}host_size = "1KiB"{newline}'
    (config := tmp_path / "ucm.toml").write_bytes(text.encode(encoding))
    assert read_settings({}, config).host_size == 1024


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"host_size = 8GiB", "line 1"),
        (b"size = 1", "unknown setting"),
        (b"\n# gr\xf6\xdfe", "line 2: not UTF-8"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b" " * (2 << 20), "larger than the limit"),
    ],
    ids=["syntax", "unknown", "encoding", "nesting", "size"],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (config := tmp_path / "ucm.toml").write_bytes(content)
    with pytest.raises(ucm.InvalidArgumentError, match=rf"ucm\.toml.*{cause}"):
        read_settings({}, config)


def test_the_manual_lists_exactly_the_settings():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert listed == [setting.name for setting in fields(Settings)]


def test_importing_starts_no_thread_and_no_torch():
    script = "import threading, ucm, ucm.cli.main; print('torch' in sys.modules, threading.active_count())"
    assert run_python(script).split() == ["False", "1"]


def test_a_bare_number_never_opens_a_socket_wider_than_it_reads():
    assert {read_settings({"socket_mode": mode}).socket_mode for mode in (660, 0o660, "0660")} == {"660"}
    for mode in (400, 440, 444, 500):
        with pytest.raises(ucm.InvalidArgumentError, match="socket_mode must be octal"):
            read_settings({"socket_mode": mode})
