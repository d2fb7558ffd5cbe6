from vllm_kiln.comparing import names

PAGE = """\
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a \\"b\\", c=\\"d\\""} 0.0
# TYPE vllm:e2e_request_latency_seconds histogram
vllm:e2e_request_latency_seconds_bucket{le="0.3",model_name="m"} 1.0
# TYPE vllm:e2e_request_latency_seconds_created gauge
# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{block_size="16",num_gpu_blocks="100",swap_space="4"} 1.0
"""


def judged(new_page):
    old = names.metrics_in(PAGE)
    return [
        finding for finding in names.judge_metrics(old, old, names.metrics_in(new_page)) if finding.blocks
    ]


def test_a_renamed_metric_is_named_with_its_new_name():
    (finding,) = judged(PAGE.replace("requests_running", "requests_in_flight"))
    assert finding.name == "vllm:num_requests_running"
    assert "vllm:num_requests_in_flight" in finding.detail


def test_a_lost_label_blocks():
    (finding,) = judged(PAGE.replace('engine="0",', ""))
    assert finding.detail == "This metric has lost labels: engine."


def test_settings_and_creation_times_may_come_and_go():
    assert judged(PAGE.replace(',swap_space="4"', "").replace("seconds_created", "other_created")) == []


def test_a_dead_page_is_one_finding():
    assert [finding.name for finding in judged("")] == ["all"]


def test_the_cache_holds_its_blocks_times_their_size():
    assert names.cache_capacity(PAGE) == 1600
    assert names.cache_capacity(PAGE.replace('"100"', '"None"')) is None


def test_only_a_package_that_users_may_rely_on_blocks():
    def package(*needs, optional=()):
        return {"version": "1", "needs": list(needs), "can_use": [*needs, *optional]}

    old = {
        "vllm": package("ray", "web"),
        "web": package("helper", optional=["ray", "orjson"]),
        **dict.fromkeys(["ray", "helper", "orjson", "ours"], package()),
    }
    new = {"vllm": package("web"), "web": package()}
    findings = names.judge_packages(old, new, asked_for={"orjson"})
    assert {finding.name: finding.blocks for finding in findings} == {
        "ray": True,
        "orjson": True,
        "ours": True,
        "helper": False,
    }
