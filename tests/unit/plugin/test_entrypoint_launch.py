from dataclasses import replace

import pytest

from vllm_kiln_plugin import portable
from vllm_kiln_plugin.entrypoint import launch
from vllm_kiln_plugin.entrypoint.limits import Limits, read_limits
from vllm_kiln_plugin.serve_flags import FlagError

GIB = 2**30


def plan(words, defaults="", environment=None, share=0.0, version="0.32.0", quota=None):
    spec = {"serve": {"args": defaults.split(), "kv_cache_share": share}, "vllm": {"version": version}}
    return launch.plan(words.split(), environment or {}, spec, Limits(10 * GIB, quota))


@pytest.mark.parametrize(
    ("default", "given"),
    [
        ("--max-model-len 9", "--max_model_len=5"),
        ("--enforce-eager", "--no-enforce-eager"),
        ("--tensor-parallel-size 2", "-tp 1"),
        ("--served-model-name a b", "--served-model-name c"),
        ("--seed -1", "--seed 2"),
        ("--optimization-level 1", "-O3"),
        ("-cc.mode 1", '--compilation-config {"a":2}'),
        ('--compilation-config {"mode":1}', "-cc.mode=2"),
        ("-cc.mode 1", '--compil {"a":2}'),
        ("--tensor-parallel-size 2", "-t 1"),
    ],
)
def test_the_users_flag_wins_in_any_spelling(default, given):
    words = plan(f"m {given}", f"{default} --dtype half").command.words()
    assert words == f"m --dtype half {given}".split()


def test_a_dotted_key_keeps_the_other_keys_of_a_default():
    words = plan("m -cc.a.b=3", '--compilation-config {"a":{"b":1,"c":"x"}}').command.words()
    assert words == ["m", '-cc.a.c="x"', "-cc.a.b=3"]


def test_a_config_file_wins_over_defaults_but_not_over_flags(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("enforce_eager: false\nport: 1\nhost: localhost\n")
    command = plan(f"--port 2 --model=m --config={config}", "--enforce-eager").command
    assert command.words() == ["m", "--port", "2", "--config", str(config)]
    assert command.value("port") == "2"
    assert command.value("host") == "localhost"


@pytest.mark.parametrize(
    ("words", "message"),
    [("a --model b", "twice"), ("--model", "needs a value"), ("m -tp x", "whole number")],
)
def test_bad_arguments_are_explained(words, message):
    with pytest.raises(FlagError, match=message):
        plan(words, share=0.5)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "Mount it"), ("a: [", "not valid"), ("- a", "must map")]
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(FlagError, match=message):
        plan(f"m --config {tmp_path}/c.yaml")


def test_portable_mode_goes_beneath_the_users_environment():
    given = {"KILN_PORTABLE": "1", "VLLM_PLUGINS": "x", "TORCHDYNAMO_DISABLE": "0"}
    result = plan("m", environment=given)
    assert result.environment == portable.ENVIRONMENT | given | {
        "VLLM_PLUGINS": "x,kiln_portable,kiln_patches"
    }
    assert result.command.value("kv-cache-memory-bytes") == str(10 * GIB // 4)


def test_portable_mode_hides_a_vendors_plugins(tmp_path, monkeypatch):
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    points = (
        "[vllm.platform_plugins]\nacme = acme:platform\n[vllm.general_plugins]\nacme_ops = acme.ops:load\n"
    )
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    for given in ({}, {"VLLM_PLUGINS": "acme,acme_ops"}):
        result = plan("m", environment={"KILN_PORTABLE": "1", **given})
        assert result.environment["VLLM_PLUGINS"] == "kiln_portable,kiln_patches"


def test_the_cache_is_split_between_workers():
    result = plan("m -tp 2", share=0.5)
    assert result.command.value("kv-cache-memory-bytes") == str(10 * GIB // 4)
    assert "2.50 GiB" in result.notes[0]


def test_old_releases_get_whole_gibibytes():
    result = plan("m", share=0.25, version="0.18.1")
    assert result.command.words() == ["m"]
    assert result.environment == {"VLLM_CPU_KVCACHE_SPACE": "2"}


@pytest.mark.parametrize(
    ("words", "environment"),
    [
        ("m --kv-cache-memory 1", {}),
        ("m --gpu_memory_utilization=.5", {}),
        ("m --device-memory-util .5", {}),
        ("m", {"VLLM_CPU_KVCACHE_SPACE": "1"}),
    ],
)
def test_a_chosen_cache_size_is_left_alone(words, environment):
    result = plan(words, environment=environment, share=0.5)
    assert result.command.words() == words.split()
    assert result.environment == environment
    assert result.notes == []


def test_threads_follow_the_quota_unless_chosen():
    fitted = plan("m -tp 2", share=0.5, quota=4.5).environment
    assert fitted == {"OMP_NUM_THREADS": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    assert plan("m", "", {"OMP_NUM_THREADS": "7"}, 0.5, quota=2).environment["OMP_NUM_THREADS"] == "7"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "max", "cpu.max": "max 100000"}, Limits(4096, None)),
        ({"memory.events": "oom_kill 0", "a/b/memory.events": "oom_kill 0"}, Limits(4096, None)),
        ({"a/memory.max": "100", "a/b/cpu.max": "50000 100000"}, Limits(100, 0.5, 100)),
        ({"memory.max": "9999", "cpu.max": "999999 1"}, Limits(4096, None, 9999)),
        (
            {"memory/memory.limit_in_bytes": "7", "cpu/cpu.cfs_quota_us": "1", "cpu/cpu.cfs_period_us": "4"},
            Limits(7, 0.25, 7),
        ),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "4"}, Limits(4096, None)),
    ],
)
def test_limits_come_from_either_cgroup_version(tmp_path, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/meminfo": "MemAvailable:  4 kB", "proc/self/cgroup": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = read_limits(tmp_path)
    assert replace(found, memory_events="") == expected
    assert found.memory_events.endswith("a/b/memory.events") == ("a/b/memory.events" in files)


@pytest.mark.parametrize(
    ("words", "environment", "is_own_engine", "is_fast"),
    [
        ("m", {}, True, True),
        ("m", {}, False, False),
        ("m -tp 2", {}, True, False),
        ("m", {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, True, False),
    ],
)
def test_only_a_lone_portable_worker_starts_fast(words, environment, is_own_engine, is_fast):
    spec = {
        "serve": {"args": [], "kv_cache_share": 0, "portable": is_own_engine},
        "vllm": {"version": "0.32.0"},
    }
    planned = launch.plan(words.split(), {"KILN_PORTABLE": "1", **environment}, spec, Limits(GIB, None))
    assert ("KILN_FAST_START" in planned.environment) == is_fast


def test_the_images_own_config_file_is_read_and_may_name_the_model(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("model: org/configured\ntensor-parallel-size: 2\n")
    command = plan("", f"--config={config}").command
    assert command.words() == ["--config", str(config)]
    assert command.model == "org/configured"
    assert command.workers == 2


@pytest.mark.parametrize(("given", "model"), [("", "default"), ("mine", "mine"), ("--model mine", "mine")])
def test_the_users_model_replaces_the_images(given, model):
    assert plan(given, "--model default").command.words() == [model]
