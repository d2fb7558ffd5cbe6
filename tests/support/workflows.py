"""Run the commands of a CI job here, as its service would."""

import json
import os
import re
import subprocess

import yaml

from support.devices import CHECKOUT

WORKFLOWS = CHECKOUT / ".github/workflows"
RUNNERS = CHECKOUT / "examples/gitlab/runners.yml"


def commit_all(folder):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init", "-q"], ["add", "--all"], [*identity, "commit", "-qm", "change"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def _value(expression, context):
    if found := re.fullmatch(r"fromJSON\((.+)\)\.(\w+)", expression):
        value = json.loads(_value(found[1], context)).get(found[2], "")
        return json.dumps(value) if isinstance(value, bool) else value
    kind, *keys = expression.split(".")
    value = context[kind]
    for key in keys:
        value = (value or {}).get(key, "")
    return value


def run_script(script, variables, expect=0, cwd=CHECKOUT):
    environment = {**os.environ, "CI": "true", "RUNNER_ENVIRONMENT": "self-hosted", **variables}
    result = subprocess.run(
        ["bash", "-e", "-c", script], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout + result.stderr


def read_workflow(file):
    return yaml.safe_load((WORKFLOWS / file).read_text())


def run_github_job(file, name, context, machine, expect=0, cwd=CHECKOUT):
    """`machine` holds the runner's own variables. `expect` and the output are those of the last command."""
    workflow = read_workflow(file)
    steps = [step for step in workflow["jobs"][name]["steps"] if "run" in step]
    for step in steps:
        variables = {
            variable: re.sub(r"\$\{\{ (.+?) }}", lambda found: str(_value(found[1], context)), text)
            for variable, text in {**workflow.get("env", {}), **step.get("env", {})}.items()
        }
        condition = re.fullmatch(r"env\.(\w+) == '(\w+)'", step.get("if", ""))
        if condition and variables[condition[1]] != condition[2]:
            continue
        output = run_script(step["run"], {**machine, **variables}, expect if step is steps[-1] else 0, cwd)
    return output
