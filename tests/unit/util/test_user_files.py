"""How the bytes of a user's file become text."""

from pathlib import Path

import pytest

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.user_files import decode_text
from vllm_kiln.errors import UsageError
from vllm_kiln.site.other_tools import conda_settings
from vllm_kiln.site.site import combined_bundle
from vllm_kiln.upgrading.editing import with_version

TEXT = '# Café 上海\n[vllm]\nversion = "0.1"\n'
SAVED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "PowerShell": f"\ufeff{TEXT}".replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_text_is_the_same_however_it_was_saved(form):
    assert decode_text(SAVED[form], "a.toml") == TEXT


@pytest.mark.parametrize("form", SAVED)
def test_an_upgrade_changes_only_the_version(form):
    edited = with_version(SAVED[form], "0.2", "a.toml")
    assert decode_text(edited, "a.toml") == TEXT.replace("0.1", "0.2")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("a\n# Café\n".encode("cp1252"), "a.toml: line 2 is not UTF-8 text"),
        (b"\xef\xbb\xbfa\n\n\xff", "a.toml: line 3 is not UTF-8 text"),
        ("\ufeff上\nb".encode("utf-16-le")[:-1], "a.toml: line 2 is not UTF-16-LE text"),
    ],
)
def test_bytes_that_are_not_text_are_refused_with_their_line(content, problem):
    with pytest.raises(UsageError, match=problem):
        decode_text(content, "a.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_certificate_as_windows_saves_it(tmp_path, encoding):
    certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    (tmp_path / "ca.pem").write_text(f"# Société\n{certificate}", encoding, newline="\r\n")
    bundle = combined_bundle((str(tmp_path / "ca.pem"),), Cache(tmp_path, tmp_path))
    assert Path(bundle).read_bytes().startswith(certificate.encode())


def test_a_no_break_space_in_condarc_is_named(tmp_path):
    (tmp_path / "condarc").write_text("channels:\n  - conda-forge\nssl_verify:\xa0true\n", "utf-8")
    with pytest.raises(UsageError, match=r"line 3\. That line has a no-break space"):
        list(conda_settings({"CONDARC": str(tmp_path / "condarc")}))
