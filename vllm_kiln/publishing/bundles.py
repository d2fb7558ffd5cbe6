"""Read and make Sigstore bundles, the files in which cosign gives and takes a signature. Nothing here checks one."""

import base64
import hashlib
import json
from contextlib import suppress

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_KEYS = {"mediaType", "verificationMaterial", "dsseEnvelope"}


def is_bundle(content: bytes) -> bool:
    """cosign reads any other file in an older format, where it may believe a key that the file itself gives."""
    try:
        return bool(json.loads(content).keys() == _KEYS)
    except (ValueError, AttributeError, RecursionError):
        return False


def statement_in(bundle: bytes) -> dict[str, object]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(base64.b64decode(json.loads(bundle)["dsseEnvelope"]["payload"])))
    return {}


def envelope_in(bundle: bytes) -> bytes:
    """The signed statement. One bundle always gives the same bytes."""
    return json.dumps(json.loads(bundle)["dsseEnvelope"], sort_keys=True).encode()


def signature_in(bundle: bytes) -> str:
    """The signature in a bundle from `cosign sign-blob`."""
    return str(json.loads(bundle)["messageSignature"]["signature"])


def around_signature(message: bytes, signature: str) -> bytes:
    """A bundle for `cosign verify-blob --key`."""
    digest = base64.b64encode(hashlib.sha256(message).digest()).decode()
    bundle = {
        "mediaType": MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": "the key that is given"}},
        "messageSignature": {
            "messageDigest": {"algorithm": "SHA2_256", "digest": digest},
            "signature": signature,
        },
    }
    return json.dumps(bundle).encode()
