"""Install a hotfix's packages over a release's, and add them to the record that the audit reads."""

import json

from installing import DOWNLOADS, HOME, finish, install, scratch_folder

if __name__ == "__main__":
    record = HOME / "installed/dependencies.json"
    earlier = json.loads(record.read_text())["packages"]
    added = json.loads((DOWNLOADS / "installed.json").read_text())["packages"]
    with scratch_folder() as scratch:
        install(sorted(DOWNLOADS.glob("packages/*")), scratch, "--reinstall")
    finish("dependencies", added)
    record.write_text(json.dumps({"format": 1, "packages": {**earlier, **added}}))
