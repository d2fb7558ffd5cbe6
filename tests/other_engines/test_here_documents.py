"""What Docker 20.10 cannot build. `scripts/test --current-docker` runs it."""

import pytest

from support.devices import run_python
from support.engine import build

# Under KILN_PULL=never the tool leaves the first line out. If it did not, this port of loopback would refuse.
DOCKERFILE = """\
# syntax=127.0.0.1:9/docker/dockerfile:1.6
ARG BASE_IMAGE
FROM "$BASE_IMAGE"
USER root
RUN <<EOF
set -e
mkdir -p /opt/team
python - <<PY
from pathlib import Path
Path("/opt/team/ready").write_text("from a here-document")
PY
EOF
"""


@pytest.mark.engines("containerd")
def test_a_base_dockerfile_with_a_here_document_builds(engine, small, small_build):
    device = f"""
        extends = "small"
        vllm.source = "base"
        base = {{ dockerfile = "Dockerfile", build_args = {{ BASE_IMAGE = "{small_build[1]["image"]}" }} }}
    """
    small.add("here", device, {"Dockerfile": DOCKERFILE})
    _, image = build(small, "here", "--no-smoke")
    assert run_python(image["id"], "print(open('/opt/team/ready').read())") == "from a here-document"
