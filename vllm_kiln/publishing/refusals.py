"""The refusals that publishing, exporting and verifying have in common."""

from vllm_kiln.errors import PublishError

MISMATCH_REMEDY = "Do not use this image. Build and publish it again."


def rehearsal_error(name: str) -> PublishError:
    return PublishError(
        f"{name} is a rehearsal, which is never published or exported: it is not the vendor's stack.",
        "Build on the vendor's base, without --rehearse.",
    )
