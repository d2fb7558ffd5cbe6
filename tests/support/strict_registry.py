"""What real services refuse, as rules for the relay in front of the real registry.

Each rule takes the registry's state and a request, and returns an answer or lets the request pass.
"""

import json
import re
import threading
from functools import partial

from support.registry import error_answer
from vllm_kiln.oci.manifests import DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OCI_MANIFEST, digest_of

DOCKER_TYPES = (
    DOCKER_MANIFEST,
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
OCI_TYPES = (
    OCI_MANIFEST,
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
)
EMPTY = "application/vnd.oci.empty.v1+json"
COSIGN_LAYER = "application/vnd.dev.cosign.simplesigning.v1+json"
# Part of the table that GitLab's migrations fill.
GITLAB_TYPES = {*DOCKER_TYPES, *OCI_TYPES, DOCKER_INDEX, OCI_INDEX, EMPTY, COSIGN_LAYER}
GITLAB_TYPES |= {"application/vnd.cyclonedx+json", "application/vnd.dsse.envelope.v1+json"}


class Strict:
    """An `intercept` for the relay, for one repository. It notes each manifest and tag that gets through."""

    def __init__(self, *rules):
        self.rules, self.manifests, self.tags, self.refusals = rules, {}, {}, 0
        self.scans, self.vulnerable = set(), set()
        self._lock = threading.Lock()

    def __call__(self, request):
        found = re.search(r"/(manifests|referrers)/([^/?]+)", request.path)
        if not found:
            return None
        request.route, request.name = found.groups()
        request.manifest = json.loads(request.body) if request.command == "PUT" else {}
        request.is_read = request.route == "manifests" and request.command in ("GET", "HEAD")
        with self._lock:
            for rule in self.rules:
                if answer := rule(self, request):
                    self.refusals += 1
                    return answer
            return self.forward(request)

    def forward(self, request):
        answer = request.forward()
        if request.manifest and answer[0] == 201:
            self.manifests[digest_of(request.body)] = request.body
            if ":" not in request.name:
                self.tags[request.name] = digest_of(request.body)
        return answer

    def contents(self):
        return set(self.manifests), dict(self.tags)


def listed_types_only(registry, request):
    """GitLab. The reason is in `detail` alone."""
    manifest = request.manifest
    parts = [manifest.get("config", {}), *manifest.get("layers", ())]
    unknown = {manifest.get("artifactType"), *(it.get("mediaType") for it in parts)} - {None, *GITLAB_TYPES}
    detail = f"unknown media type: {min(unknown, default='')}"
    return unknown and error_answer(400, "MANIFEST_INVALID", "manifest invalid", detail=detail)


def shared_tag_is_the_subject(registry, request):
    """GitLab, as reported to oras-go."""
    if request.is_read and re.fullmatch(r"sha256-\w{64}", request.name):
        request.path = request.path.replace("/sha256-", "/sha256:")
        return request.forward()
    return None


def no_empty_config(registry, request):
    """Alibaba ACR."""
    is_empty = request.manifest.get("config", {}).get("mediaType") == EMPTY
    return is_empty and error_answer(403, "DENIED", f"unknown manifest class for {EMPTY}")


def no_oci_index(registry, request):
    """Huawei SWR."""
    is_index = request.manifest and request.headers["Content-Type"] == OCI_INDEX
    return is_index and error_answer(400, "MANIFEST_INVALID", "Invalid image, fail to parse 'manifest.json'")


def referrers_refused(status, headers=()):
    """Harbor 2.7 sends 401 with no challenge."""
    return lambda registry, request: request.route == "referrers" and (status, dict(headers), b"")


def subject_header(registry, request):
    """ECR sent it before it had the route."""
    if subject := request.manifest.get("subject"):
        status, headers, body = registry.forward(request)
        return status, {**headers, "OCI-Subject": subject["digest"]}, body
    return None


def _referrers(type_of, registry, request):
    if request.route != "referrers":
        return None
    entries = [
        {"mediaType": OCI_MANIFEST, "digest": digest, "size": len(body), "artifactType": type_of(manifest)}
        for digest, body in registry.manifests.items()
        if (manifest := json.loads(body)).get("subject", {}).get("digest") == request.name
        if type_of(manifest)
    ]
    index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}
    return 200, {"Content-Type": OCI_INDEX}, json.dumps(index).encode()


referrers = partial(_referrers, lambda manifest: manifest["artifactType"])
referrers_by_config_type = partial(_referrers, lambda manifest: manifest["config"]["mediaType"])  # Harbor 2.9
referrers_always_empty = partial(_referrers, lambda manifest: None)


def immutable_like_harbor(registry, request):
    """It refuses the same content too."""
    is_taken = request.manifest and request.name in registry.tags
    return is_taken and error_answer(412, "PRECONDITION", f"'{request.name}' configured as immutable.")


def immutable_like_ecr(registry, request):
    moves = request.manifest and registry.tags.get(request.name) not in (None, digest_of(request.body))
    return moves and error_answer(400, "TAG_INVALID", f"The image tag '{request.name}' already exists")


def _policed(registry, request):
    """The digest that is asked for. Harbor's policies exempt cosign itself, and a signature under a `.sig` tag."""
    digest = registry.tags.get(request.name, request.name)
    is_signature = any(tag.endswith(".sig") and it == digest for tag, it in registry.tags.items())
    is_exempt = is_signature or "cosign" in request.headers["User-Agent"]
    return request.is_read and digest in registry.manifests and not is_exempt and digest


def signed_only(registry, request):
    """Harbor before 2.15, which does not count a bundle as a signature."""
    digest = _policed(registry, request)
    is_unsigned = digest and f"{digest.replace(':', '-')}.sig" not in registry.tags
    return is_unsigned and error_answer(412, "PROJECTPOLICYVIOLATION", "The image is not signed by cosign.")


def scanned_only(registry, request):
    """Harbor scans no manifest that has a subject. Here a scan ends once the image has been refused."""
    digest = _policed(registry, request)
    if not digest or b'"subject"' in registry.manifests[digest]:
        return None
    passes = digest in registry.scans and digest not in registry.vulnerable
    registry.scans.add(digest)
    return not passes and error_answer(412, "PROJECTPOLICYVIOLATION", "current image cannot be pulled")


HARBOR_2_9 = (immutable_like_harbor, signed_only, scanned_only, referrers_by_config_type)
EVERYTHING = (
    listed_types_only,
    no_empty_config,
    no_oci_index,
    referrers_refused(401),
    immutable_like_harbor,
    signed_only,
    scanned_only,
    subject_header,
)
