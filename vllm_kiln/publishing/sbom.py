"""List the packages in an image, for its SBOM."""

import json

from vllm_kiln._util.paths import in_image_script
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import PublishError, last_lines
from vllm_kiln.proving.injecting import manifest_and_injection
from vllm_kiln.scanning.syft import add_what_syft_finds, find_syft


def sbom_of(engine: Engine, image: Image, device: Device | None = None) -> bytes:
    from vllm_kiln.publishing.sbom_document import sbom_document  # Its library is slow to import.

    manifest, injection = manifest_and_injection(engine, image, device)
    launch = Launch(image.id, "sbom", ["-c", in_image_script("list_contents")], "python")
    if injection:
        launch = injection.added_to(launch)
    output = run_to_end(engine, launch, 600)
    if output.exit_code != 0:
        raise PublishError(
            f"The packages of {image.reference} cannot be listed:\n{last_lines(output.stderr, 5)}",
            "An image is not published without its SBOM. Build it again.",
        )
    contents = output.printed_json()
    if manifest.lent:  # The plugin was only mounted, and is no part of the image.
        contents["packages"] = [
            package for package in contents["packages"] if package["name"] != "vllm-kiln-plugin"
        ]
    return sbom_document(contents, image, manifest)


def full_sbom_of(engine: Engine, image: Image, device: Device | None = None) -> bytes:
    """With all that Syft finds too, where it is installed. A policy that is set later then has all that it needs."""
    sbom = sbom_of(engine, image, device)
    syft = find_syft(engine.site)
    if syft is None:
        return sbom
    document = json.loads(sbom)
    add_what_syft_finds(document, engine, image, syft)
    return json.dumps(document, indent=1).encode() + b"\n"
