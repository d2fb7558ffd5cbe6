import os

from vllm_kiln.in_image.http_requests import open_nodes


def test_the_nodes_that_a_process_holds_are_listed(tmp_path):
    with open("/dev/zero", "rb"), open(tmp_path / "file", "w"):
        held = open_nodes(os.getpid())
    assert "/dev/zero" in held
    assert str(tmp_path / "file") not in held
    assert "/dev/zero" not in open_nodes(os.getpid())
