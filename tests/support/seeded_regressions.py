"""Regressions that a release may bring. In an image this is `sitecustomize`, and SEEDED names those in force."""

import dataclasses
import os
import time
from pathlib import Path

# The finding that each must give.
EXPECTED = {
    "slowdown": "speed/time-between-tokens",
    "memory": "memory/peak-memory",
    "metric": "metrics/vllm:num_requests_running",
    "route": "routes/POST /v1/responses",
    "template": "answers/prompt-tokens",
    "attention": "answers/log-probabilities",
    "tool-parser": "parsing/tool-call",
}
PARSER_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
OTHER_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
# 30% of what the server has with the small model.
MORE_MEMORY = 870_000_000
# vLLM's threads spin while they wait for each other, so beside another busy program one thread is the fastest.
ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
kept = []


def env_lines(variables):
    return "\n".join(f'env.{name} = "{value}"' for name, value in variables.items())


def device_with(names, variables=None):
    """The text and the files of a device that has those regressions, and is `cpu` otherwise."""
    arguments = [
        *PARSER_FLAGS,
        *(["--chat-template", "/opt/seeded/chat.jinja"] if "template" in names else []),
    ]
    variables = {"PYTHONPATH": "/opt/seeded", "SEEDED": ",".join(names), **(variables or {})}
    text = f"""
        extends = "cpu"
        {env_lines(variables)}
        files = {{ "/opt/seeded/sitecustomize.py" = "seeded.py", "/opt/seeded/chat.jinja" = "chat.jinja" }}
        serve.args = {arguments!r}
    """
    return text, {"seeded.py": Path(__file__).read_text(), "chat.jinja": OTHER_TEMPLATE}


def slow_down(module):
    def slower(step):
        def slow_step(engine):
            started = time.monotonic()
            result = step(engine)
            time.sleep((time.monotonic() - started) / 4)
            return result

        return slow_step

    module.EngineCore.step = slower(module.EngineCore.step)
    module.EngineCore.step_with_batch_queue = slower(module.EngineCore.step_with_batch_queue)


def waste_memory(module):
    start = module.EngineCore.__init__

    def init(engine, *given, **named):
        start(engine, *given, **named)
        kept.append(b"x" * MORE_MEMORY)

    module.EngineCore.__init__ = init


def rename_metric(module):
    start = module.Gauge.__init__

    def init(gauge, name, *given, **named):
        start(gauge, name.replace("num_requests_running", "num_requests_in_flight"), *given, **named)

    module.Gauge.__init__ = init


def lose_route(module):
    add = module.APIRouter.add_api_route

    def add_api_route(router, path, *given, **named):
        if path != "/v1/responses":
            add(router, path, *given, **named)

    module.APIRouter.add_api_route = add_api_route


def spoil_attention(module):
    attend = module.paged_attention

    def paged_attention(*given):
        return attend(*given[:-1], dataclasses.replace(given[-1], scale=given[-1].scale * 1.02))

    module.paged_attention = paged_attention


def break_tool_parser(module):
    parser = module.Hermes2ProToolParser
    extract = parser.extract_tool_calls

    def extract_tool_calls(self, model_output, *given, **named):
        return extract(self, model_output.replace('"arguments"', '"parameters"'), *given, **named)

    parser.extract_tool_calls = extract_tool_calls


HOOKS = {
    "slowdown": ("vllm.v1.engine.core", slow_down),
    "memory": ("vllm.v1.engine.core", waste_memory),
    "metric": ("prometheus_client.metrics", rename_metric),
    "route": ("fastapi.routing", lose_route),
    "attention": ("vllm_kiln_plugin.portable.attention", spoil_attention),
    "tool-parser": ("vllm.tool_parsers.hermes_tool_parser", break_tool_parser),
}

if __name__ == "sitecustomize":
    from vllm_kiln_plugin.import_hooks import when_imported

    for name in HOOKS.keys() & os.environ.get("SEEDED", "").split(","):
        when_imported(*HOOKS[name])
