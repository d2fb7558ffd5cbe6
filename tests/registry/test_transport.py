import io
import json
import os
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from support.registry import (
    BASIC,
    LOGIN,
    PASSWORD,
    USER,
    CraneRegistry,
    Registry,
    error_answer,
    key_pair,
    releases_of,
    run,
)
from support.site import this_site
from vllm_kiln.oci.manifests import OCI_INDEX, digest_of
from vllm_kiln.publishing.published import read_published
from vllm_kiln.publishing.signing import Signer
from vllm_kiln.registry import access as trust


@pytest.fixture
def guarded(candidate, secure_registry):
    return candidate(name=secure_registry.new_repository(), login=(USER, PASSWORD))


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return lambda **config: (tmp_path / "config.json").write_text(json.dumps(config))


def test_password_on_standard_input(kiln, guarded, monkeypatch):
    accepted = [(f"{PASSWORD}\r\n".encode(encoding), 0) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    for typed, code in (*accepted, (b"not-the-password", 6), (b"", 2), (b"caf\xe9", 2)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        outcome = kiln("promote", guarded, *LOGIN)
        assert outcome.code == code
        assert ("UNAUTHORIZED" in outcome.err and "docker login" in outcome.err) == (code == 6)
        assert PASSWORD not in outcome.out + outcome.err


def test_dockers_logins_and_helpers(kiln, guarded, secure_registry, docker_config, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-team"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    host = secure_registry.host
    broken = {"other.invalid": "absent"}
    docker_config(auths={host: {"auth": BASIC}}, credHelpers=broken)
    assert kiln("verify", guarded).code == 0
    docker_config(credHelpers={host: "team", **broken})
    assert kiln("verify", guarded).code == 0
    docker_config(credHelpers={host: "absent"})
    with pytest.warns(UserWarning, match="not installed"):
        outcome = kiln("verify", guarded)
    assert outcome.code == 6
    assert "credential helper" in outcome.err


def test_away_from_loopback_a_private_ca_must_be_named(
    kiln, guarded, secure_registry, docker_config, tmp_path, monkeypatch
):
    docker_config(auths={secure_registry.host: {"auth": BASIC}})
    monkeypatch.setattr(trust, "is_loopback", lambda registry: False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("KILN_CONFIG", str(tmp_path / "kiln.toml"))
    named = (
        f'ca_bundle = "{secure_registry.folder}/ca.pem"',
        f'insecure_registries = ["{secure_registry.host}"]',
    )
    for setting in ("", *named):
        (tmp_path / "kiln.toml").write_text(setting)
        outcome = kiln("verify", guarded)
        assert outcome.code == (0 if setting else 6)
        assert ("ca_bundle" in outcome.err) == (not setting)


def test_a_client_certificate_in_certs_d_serves_cosign_too(kiln, candidate, docker_config, tmp_path):
    with Registry(tmp_path, secure=True, wants_certificate=True) as registry:
        docker_config(auths={registry.host: {"auth": BASIC}})
        folder = Path(os.environ["HOME"], ".config/docker/certs.d", registry.host)
        folder.mkdir(parents=True)
        for file in ("client.cert", "client.key"):
            shutil.copy(tmp_path / file, folder)
        image = candidate(name=registry.new_repository(), login=(USER, PASSWORD))
        key, public = key_pair(tmp_path / "keys")
        read_published(image.repository, image.manifest).sign(Signer(this_site(), str(key)))
        assert kiln("verify", image, "--key", public).code == 0
        (folder / "client.key").unlink()
        assert "Put its key beside it as client.key" in kiln("verify", image).err
        (folder / "client.cert").unlink()
        assert kiln("verify", image).code == 6


def test_a_second_implementation_holds_a_signed_release_of_two_platforms(kiln, candidate, tmp_path):
    key, public = key_pair(tmp_path / "keys")
    with CraneRegistry(tmp_path) as registry:
        name = registry.new_repository()
        images = [candidate(name=name), candidate(name=name, platform="linux/arm64", is_oci=True)]
        for image in images:
            read_published(image.repository, image.manifest).sign(Signer(this_site(), str(key)))
        assert kiln("promote", *images, "--sign-key", key).code == 0
        assert kiln("verify", f"{name}:card-latest", "--key", public).out.count("valid on the image") == 2
        run("cosign", "verify", "--key", public, "--insecure-ignore-tlog", f"{name}:card-latest")


def test_a_token_service_gives_each_scope(kiln, candidate, repo, relay, docker_config):
    def guard(request):
        if request.path.startswith("/token"):
            (scope,) = parse_qs(urlsplit(request.path).query)["scope"]
            allowed = request.headers["Authorization"] == f"Basic {BASIC}"
            return (200, {}, json.dumps({"token": scope}).encode()) if allowed else (401, {}, b"")
        scope = "repository:team:pull" + ",push" * (request.command == "PUT")
        if (request.headers["Authorization"] or "").startswith(f"Bearer {scope}"):
            return None
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{relay.host}/token",scope="{scope}"'}, b""

    image = relay.via(str(candidate()))
    relay.intercept = guard
    assert kiln("promote", image).code == 6
    docker_config(auths={relay.host: {"auth": BASIC}})
    assert kiln("promote", image).code == 0
    assert "card-latest" in releases_of(repo)


def test_passing_faults_are_retried(kiln, candidate, repo, relay):
    image = relay.via(str(candidate()))
    seen = set()

    def fail_each_once(request):
        is_first = (request.command, request.path) not in seen
        seen.add((request.command, request.path))
        return error_answer(503, "UNAVAILABLE", "busy") if is_first else None

    relay.intercept = fail_each_once
    assert kiln("promote", image).code == 0
    assert "card-latest" in releases_of(repo)


def test_tags_are_listed_page_by_page(kiln, candidate, repo, relay):
    assert kiln("promote", candidate()).code == 0
    relay.intercept = lambda request: (
        request.path.endswith("tags/list")
        and (
            200,
            {"Link": f'<{request.path}?last=a>; rel="next"'},
            b'{"tags": ["a"]}',
        )
    )
    assert "card-0.32.0-r2" in kiln("promote", relay.via(str(candidate()))).out


def test_a_registry_with_the_referrers_api_gets_no_tags_for_documents(kiln, candidate, repo, relay):
    referrers = {}

    def serve_referrers(request):
        if "/referrers/" in request.path:
            listed = referrers.get(urlsplit(request.path).path.rpartition("/")[2], [])
            return (
                200,
                {"Content-Type": OCI_INDEX},
                json.dumps({"schemaVersion": 2, "manifests": listed}).encode(),
            )
        if request.command == "PUT" and b'"subject"' in request.body:
            status, headers, body = request.forward()
            manifest = json.loads(request.body)
            entry = {key: manifest[key] for key in ("mediaType", "artifactType")}
            entry |= {"digest": digest_of(request.body), "size": len(request.body)}
            referrers.setdefault(manifest["subject"]["digest"], []).append(entry)
            return status, {**headers, "OCI-Subject": manifest["subject"]["digest"]}, body
        return None

    relay.intercept = serve_referrers
    image = candidate(name=relay.via(repo))
    assert kiln("promote", image).code == 0
    tags = run("oras", "repo", "tags", "--plain-http", repo).split()
    assert [tag.rpartition(".")[2] for tag in tags if tag.startswith("sha256-")] == ["released"]
    assert "application/vnd.vllm-kiln.evidence.v1+json" in run("oras", "discover", "--plain-http", image)
