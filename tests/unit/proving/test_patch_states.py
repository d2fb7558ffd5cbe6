import pytest

from vllm_kiln.proving.verdicts import ProcessReport, judge_patches


def reports(*states):
    return [
        ProcessReport(
            pid=1,
            roles=[role],
            patches={"fix": {"state": state, "detail": "why"}} if state else {},
            patch_processes={"fix": ["worker"]} if state else {},
        )
        for role, state in zip(("front-end", "worker", "worker"), states, strict=False)
    ]


@pytest.mark.parametrize(
    ("states", "status", "detail"),
    [
        (("armed", "applied"), "passed", "fix applied in worker"),
        (("applied", "applied"), "passed", "fix applied in front-end, worker"),
        (("armed", "not-needed"), "passed", "fix ran nowhere (not-needed: why)"),
        (("applied", "applied", "armed"), "failed", "fix is armed in the worker (why)"),
        (("failed", "applied"), "failed", "fix is failed in the front-end (why)"),
        (("applied", None), "failed", "fix is missing from the report of the worker"),
        (("applied",), "failed", "fix: no report from the worker"),
        ((), "failed", "fix: no process reported"),
    ],
)
def test_each_process_that_a_patch_names_must_have_it(states, status, detail):
    check = judge_patches(reports(*states), ["fix"])
    assert check.status == status
    assert check.detail == detail


def test_an_image_with_no_runtime_patches_skips_the_check():
    assert judge_patches(reports(None, None), []).status == "skipped"
