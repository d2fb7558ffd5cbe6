"""The page of `--html`: what it says, what it must not say, and what a browser makes of it."""

import math
import os

import pytest

from support.pages import comparison, in_browser, measurement, regression, text_of, tree_of
from support.records import record
from vllm_kiln._util.masking import remember_secret
from vllm_kiln._util.progress import Progress
from vllm_kiln.commands import build
from vllm_kiln.commands.outputs import save_page
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.errors import BuildError, SmokeError
from vllm_kiln.evidence import scans
from vllm_kiln.evidence.comparisons import NOT_COMPARED, AnswerPair, Finding, Side
from vllm_kiln.evidence.records import Answer, LayerSize, Waiver, failed, not_built, now, passed, skipped
from vllm_kiln.publishing.releases import Release
from vllm_kiln.site.scan_policy import ScanPolicy

HOSTILE = (
    "</pre></title></style></svg><script>document.title='ran'</script><img src=x onerror=alert(1)>"
    "\"'><a href=javascript:1>{{ 7*7 }} $\\frac{$ <!--"
)
SLOWER = Finding(kind="speed", name="first-token", old=1.0, new=2.0)


def image(level="device", **fields):
    return record(level, **{"id": "sha256:1", "image": "team/chat:r2", **fields})


def scan(text="openssl", status="open"):
    texts = dict.fromkeys(("id", "severity", "package", "version", "purl", "path", "reason"), text)
    findings = [scans.Finding(**texts, fixed_in=[text], status=status)]
    return scans.Scan(scanner=text, database_date=now(), policy=ScanPolicy(), findings=findings)


def waiver(reason):
    times = {"time": now(), "tested": now()}
    return Waiver(
        reason=reason, model="m", model_revision="", serve_flags=[], checks=[failed("chat", "")], **times
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "page.html"


@pytest.fixture
def page(path):
    def write(environment=os.environ, **results):
        save_page(path, workspace=Workspace([], environment, Progress()), **results)
        return tree_of(path.read_text())

    return write


def banner_of(tree):
    banner = tree.find(".//header")
    return banner.get("class").split()[1], text_of(banner)


def test_in_a_browser_hostile_text_stays_text_and_the_plots_are_there(page, path):
    side = Side(image=HOSTILE, id=HOSTILE, vllm_version=HOSTILE, model=HOSTILE, serve_flags=[HOSTILE])
    compared = comparison(
        old=side,
        new=side,
        model=HOSTILE,
        findings=[Finding(kind="answers", name=HOSTILE, old=HOSTILE, detail=HOSTILE, accepted=HOSTILE)],
        measurements=[measurement(HOSTILE, 1, 0, "same")],
        answers=[
            AnswerPair(name=HOSTILE, prompt=HOSTILE, old=HOSTILE, new="<b>", is_same=False, differences=[0.1])
        ],
        skipped=[HOSTILE],
    )
    evidence = image(
        **dict.fromkeys(("device", "image", "model", "dtype", "commit", "held"), HOSTILE),
        checks=[failed(HOSTILE, HOSTILE)],
        answer=Answer(prompt=HOSTILE, text=HOSTILE),
        layers=[LayerSize(name=HOSTILE, size=1, changed=[HOSTILE])],
        findings=[HOSTILE],
        waivers=[waiver(HOSTILE)],
        scan=scan(HOSTILE),
        comparisons=[compared],
    )
    page(images=[evidence], errors=[SmokeError(f"{HOSTILE}\n{HOSTILE}")])
    dom = tree_of(in_browser(path, "--dump-dom"))

    assert {element.tag for element in dom.iter()}.isdisjoint(
        {"script", "img", "a", "link", "iframe", "image"}
    )
    for element in dom.iter():
        for name, value in element.attrib.items():
            assert not name.startswith("on")
            assert value.startswith("#") or not name.endswith(("href", "src"))
    assert HOSTILE in dom.find("head/title").text
    assert text_of(dom.find(".//pre[@class='old']")) == HOSTILE
    assert len(dom.findall(".//figure/svg")) == 3
    sections = [section.get("class") for section in dom.iter("section")]
    assert sections[:4] == ["changes", "answers", "measurements", "differences"]
    assert sections[-3:] == ["checks", "findings", "provenance"]


def test_a_regression_is_named_first_and_drawing_it_needs_no_home(page, tmp_path):
    home = tmp_path / "unused"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    tree = page(
        {**environment, "HOME": str(home), "KILN_CACHE_DIR": str(tmp_path / "cache")}, comparison=regression()
    )
    assert text_of(tree.find(".//h1")) == "The new image is worse than the old one in its speed and metrics."
    assert [mark.text for mark in tree.iter("mark")] == ["Paris.", "Lyon."]
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("fields", "tone", "words"),
    [
        ({}, "good", "served correct answers on Fake card"),
        ({"level": "cpu", "top_evidence": "cpu"}, "good", "on a CPU"),
        ({"checks": [passed("a", ""), skipped("b", "")]}, "good", "do not count as passed: b."),
        ({"level": "cpu"}, "limited", "on a CPU only"),
        ({"level": "static"}, "limited", "its answers were not tested"),
        ({"rehearsal": True}, "limited", "rehearsal"),
        ({"lent_kernels": True}, "limited", "own kernels did not run"),
        ({"emulated": True}, "limited", "emulator"),
        ({"compared_model": "small", "model": "large"}, "limited", "not those of large"),
        ({"accepted": True}, "limited", "not tested at its highest level"),
        ({"waivers": [waiver("we use no chat")]}, "limited", "we use no chat"),
        ({"compares_with": "latest"}, "limited", "this result has none"),
        ({"comparisons": [comparison()]}, "good", "Nothing was found to be worse"),
        ({"comparisons": [comparison(old=None)]}, "limited", "first release"),
        ({"comparisons": [comparison(skipped=["Speed was not compared."])]}, "limited", "Speed was not"),
        ({"comparisons": [comparison(findings=[SLOWER]).accepting({"speed": "safer"})]}, "limited", "safer"),
        (
            {"comparisons": [comparison(findings=[SLOWER.model_copy(update={"outcome": "noisy"})])]},
            "limited",
            "noisy",
        ),
        ({"comparisons": [comparison(findings=[SLOWER])]}, "bad", "worse than the old one"),
        (
            {"comparisons": [comparison(findings=[Finding(kind="start", name=NOT_COMPARED)])]},
            "bad",
            "could not be",
        ),
        ({"fails": True}, "bad", "failed these checks: correctness"),
        ({"checks": [failed("health", "late", inconclusive=True)]}, "bad", "proves nothing"),
        ({"held": "It failed yesterday."}, "bad", "still blocks"),
        ({"scan": scan(status="blocking")}, "bad", "known vulnerabilities"),
    ],
)
def test_the_verdict_says_no_more_than_the_evidence(page, fields, tone, words):
    shown_tone, text = banner_of(page(images=[image(**fields)]))
    assert shown_tone == tone
    assert words in text


@pytest.mark.parametrize(("signature", "tone"), [("valid on the image", "good"), ("not checked", "limited")])
def test_a_signature_that_was_not_checked_limits_the_verdict(page, signature, tone):
    release = Release("verified", "", (image(),), signature=signature)
    assert banner_of(page(images=release.images, releases=[release]))[0] == tone


def test_an_error_outweighs_an_image_that_passed(page):
    tone, text = banner_of(page(images=[image()], errors=[SmokeError("The push was refused.")]))
    assert tone == "bad"
    assert "The push was refused." in text


def test_figures_that_are_not_finite_do_not_cost_the_page(page):
    figure = measurement("first-token", 1, 0, "worse").model_copy(
        update={"new": [1, math.inf], "change": math.inf}
    )
    pair = AnswerPair(name="a", is_same=False, differences=[math.nan, -math.inf, 0.1])
    assert len(page(comparison=comparison(measurements=[figure], answers=[pair])).findall(".//svg")) == 3


def test_secrets_are_masked_wherever_they_are(page, path):
    remember_secret("open-sesame-55")
    evidence = image(findings=["open-sesame-55"], serve_flags=["--api-key", "another-sesame"])
    page(images=[evidence], errors=[SmokeError("a\nopen-sesame-55")])
    assert "sesame" not in path.read_text()


def test_one_page_has_every_device_of_a_build(kiln, path, monkeypatch):
    error = BuildError("The step failed.")
    error.evidence = not_built("cuda", "The step failed.")
    monkeypatch.setattr(build, "_results_of_each", lambda *_: iter([error, image(device="cpu")]))
    assert kiln("--device=cuda,cpu", "--html", path).code == 4
    tree = tree_of(path.read_text())
    assert text_of(tree.find(".//h1")) == "1 of 2 images did not pass."
    assert [text_of(heading) for heading in tree.findall(".//article/header/h2")] == [
        "The cuda image was not built.",
        "The cpu image served correct answers on Fake card.",
    ]


@pytest.mark.parametrize(
    "words", [["build", "--device=cpu"], ["smoke", "--image=it"], ["verify", "absent.tar"]]
)
def test_a_command_that_fails_replaces_an_earlier_pass(kiln, page, path, words):
    page(images=[image()])
    outcome = kiln(*words, "--html", path)
    tree = tree_of(path.read_text())
    assert text_of(tree.find(".//h1")) == "This run failed."
    assert text_of(tree.find(".//*[@class='error']")) in " ".join(outcome.err.split())


def test_an_interrupted_build_leaves_no_earlier_pass(kiln, page, path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    page(images=[image()])
    monkeypatch.setattr(build, "plan_each", interrupted)
    kiln("--device=cpu", "--html", path)
    assert "interrupted" in banner_of(tree_of(path.read_text()))[1]


@pytest.mark.parametrize("name", [".", "file/page.html", "report.json"])
def test_a_bad_path_is_refused_before_the_engine_is_needed(kiln, tmp_path, name):
    (tmp_path / "file").touch()
    outcome = kiln("--device=cpu", "--html", tmp_path / name, "--report", tmp_path / "report.json")
    assert outcome.code == 2
    assert "--html" in outcome.err
