import json

from support.devices import run_kiln

FIX = "--- a/{0}/timeouts.py\n+++ b/{0}/timeouts.py\n@@ -1,3 +1,3 @@\n CONNECT = 1\n-READ = 2\n+READ = 9\n WRITE = 3\n"


def test_check_reads_what_an_image_has_installed(images, first_build):
    patches = {"fits.patch": FIX.format("vllm"), "absent.patch": FIX.format("no_such_kit")}
    images.add("checked", f'extends = "fixture"\nvllm.patches = {list(patches)}', patches)
    words = ("patches", "check", "--images", images, "--device", "checked", "--json", "--base-image")
    output = run_kiln(*words, first_build[1]["image"], expect=4)
    report, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    assert report["versions"] == {"vllm": "0.32.0+stub"}
    assert [(patch["status"], patch["fails_build"]) for patch in report["patches"]] == [
        ("ok", False),
        ("missing", True),
    ]
    assert "not on this engine" in run_kiln(*words, "kiln-no-such-image", expect=3)
