"""The most that is taken from a registry. Each is far above real use; docs/reference/publishing.md lists them."""

from vllm_kiln.errors import PublishError

MANIFEST_BYTES = 16 << 20
BLOB_BYTES = 64 << 20
LISTING_BYTES = 64 << 20
PAGES = 2000
ATTACHMENTS = 1000
PLATFORMS = 64
REDIRECTS = 10
ANSWER_SECONDS = 600
WAITING_SECONDS = 300
SCAN_SECONDS = 300


def exceeded(what: str) -> PublishError:
    return PublishError(
        f"{what}, so vllm-kiln stopped reading.",
        "No sound registry does that. Check the URL, and any proxy on the way to it.",
    )
