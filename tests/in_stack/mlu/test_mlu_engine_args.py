import os
import pickle
import sys

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.openai.cli_args import make_arg_parser
from vllm.utils import FlexibleArgumentParser

from vllm_kiln_plugin.vendors.mlu_engine_args import patch

GRAPH = {
    "enable_context_mlugraph": True,
    "context_batch_size_to_capture": 4,
    "context_seq_len_to_capture": 128,
}


def parser():
    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture
def cli(model):
    def config(flags=""):
        parsed = parser().parse_args(["--model", model, *flags.split()])
        return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()

    return config


def test_plain_vllm_has_none_of_it(cli, model):
    config = cli("-tp 2")
    assert (config.cache_config.block_size, config.model_config.max_model_len) == (16, 65536)
    assert not config.model_config.enforce_eager
    assert not config.parallel_config.disable_custom_all_reduce
    assert cli("--device cuda").scheduler_config.chunked_prefill_enabled
    for flags in ("--block-size 2048", "--kv-cache-dtype int8"):
        with pytest.raises(SystemExit):
            parser().parse_args(flags.split())
    with pytest.raises(TypeError):
        EngineArgs(model, **GRAPH)


def test_the_vendor_alone_has_its_defects(cli, load_vendor):
    load_vendor()
    sizes = [cli(flags).cache_config.block_size for flags in ("", "--block-size 16", "--block-size 0")]
    assert sizes == [1024, 2048, 0]


@pytest.mark.parametrize(
    ("name", "variables", "asked", "size"),
    [
        ("MLU370-X8", {}, None, 2048),
        ("MLU370-X8", {}, -1, 2048),
        ("MLU370-X8", {}, 16, 16),
        ("MLU370-X8", {}, 3000, 3000),
        ("MLU370-X8", {"USE_PAGED": "1"}, None, 16),
        ("MLU590-M9", {"USE_PAGED": "0"}, None, 2048),
        ("MLU590-M9", {}, 16, 16),
        ("MLU590-H3", {}, None, 16),
    ],
)
def test_block_size_is_the_same_from_cli_and_python(start, cli, model, name, variables, asked, size):
    start(name, **variables)
    assert cli(f"--block-size={asked}" if asked else "").cache_config.block_size == size
    for kind in (EngineArgs, AsyncEngineArgs):
        arguments = pickle.loads(pickle.dumps(kind(model, **({"block_size": asked} if asked else {}))))
        for _ in range(2):
            assert arguments.create_engine_config().cache_config.block_size == arguments.block_size == size
    if vendor := sys.modules.get("vllm_mlu._mlu_utils"):
        assert size == vendor.BlockSizeInfo.BLOCK_SIZE


@pytest.mark.parametrize("size", [0, -2])
def test_sizes_below_one_are_refused(start, cli, model, capsys, size):
    start()
    with pytest.raises(SystemExit):
        cli(f"--block-size={size}")
    assert "give 1 or more" in capsys.readouterr().err
    with pytest.raises(ValueError, match="give 1 or more"):
        EngineArgs(model, block_size=size).create_engine_config()


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, "--max-model-len 2049", "must fit in one block"),
        ({}, "--enable-chunked-prefill", "Chunked prefill was asked for"),
        ({}, "--device cuda --block-size 65536", "vLLM turned chunked prefill on"),
        ({"USE_PAGED": "1"}, "--block-size 32", "only block size 16"),
        ({"USE_PAGED": "yes"}, "", "neither on nor off"),
    ],
)
def test_impossible_settings_are_refused(start, cli, variables, flags, message):
    start(**variables)
    with pytest.raises(ValueError, match=message):
        cli(flags)


def test_only_an_unset_length_is_capped(start, cli, caplog):
    start()
    assert cli("--max-model-len 2048").model_config.max_model_len == 2048
    assert cli("--block-size 70000 --enable-chunked-prefill=False").model_config.max_model_len == 65536
    assert "capped" not in caplog.text
    config = cli()
    assert config.model_config.max_model_len == config.scheduler_config.max_model_len == 2048
    assert config.model_config.max_seq_len_to_capture == 2048
    assert caplog.text.count("capped from 65536") == 1


@pytest.mark.parametrize(
    ("name", "ranks", "eager"), [("MLU370-S4", 2, True), ("MLU370-S4", 1, False), ("MLU590-H3", 2, False)]
)
def test_tensor_parallelism_is_eager_on_3xx_only(start, cli, caplog, name, ranks, eager):
    start(name)
    config = cli(f"-tp {ranks}")
    assert config.model_config.enforce_eager is eager
    assert caplog.text.count("eager mode is on") == eager
    assert config.parallel_config.disable_custom_all_reduce


def test_paged_mode_on_5xx_keeps_long_contexts_and_chunked_prefill(start, cli):
    start("MLU590-M9")
    config = cli("--enable-chunked-prefill")
    assert (config.cache_config.block_size, config.model_config.max_model_len) == (16, 65536)
    assert config.scheduler_config.chunked_prefill_enabled


def test_int8_is_offered_once(start):
    start()
    assert parser()._option_string_actions["--kv-cache-dtype"].choices.count("int8") == 1
    assert parser().parse_args(["--kv-cache-dtype", "int8"]).kv_cache_dtype == "int8"


def test_graph_settings_reach_the_model_config(start, model):
    start()
    by_attribute = EngineArgs(model)
    vars(by_attribute).update(GRAPH)
    for arguments in (by_attribute, AsyncEngineArgs(model, **GRAPH)):
        config = arguments.create_engine_config().model_config
        if "vllm_mlu" in sys.modules:
            assert config.vendor_graph == (True, 4, 128)
        else:
            assert {name: getattr(config, name) for name in GRAPH} == GRAPH


def test_help_needs_no_card_but_a_config_does(card, cli):
    card.side_effect = RuntimeError("no driver")
    patch.apply()
    assert "USE_PAGED" in parser().format_help()
    card.assert_not_called()
    with pytest.raises(RuntimeError, match=r"no driver.*cnmon"):
        cli()


def test_a_simulated_card_needs_no_torch_mlu(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_mlu", None)
    os.environ.update(KILN_PORTABLE="1", KILN_SIMULATED_CARD="MLU370-X8")
    patch.apply()
    config = cli("-tp 2")
    assert (config.device_config.device_type, config.cache_config.block_size) == ("cpu", 2048)
    assert config.model_config.enforce_eager


def test_portable_mode_with_no_card_needs_nothing(cli):
    os.environ["KILN_PORTABLE"] = "1"
    patch.apply()
    assert patch.state == "not-needed"
    assert cli().cache_config.block_size == 16


def test_undo_gives_plain_vllm_back(cli, model):
    patch.apply()
    assert patch.state == "applied"
    patch.undo()
    assert EngineArgs(model).block_size == cli().cache_config.block_size == 16
