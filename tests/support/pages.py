"""Results for a page to show, and a browser to open it in."""

import random
import subprocess
import tempfile
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser

from vllm_kiln.evidence.comparisons import AnswerPair, Comparison, Finding, Measurement, Side

_WITHOUT_END_TAG = {"meta", "br"}


def measurement(name, typical, change, outcome, *, kind="speed", unit="s", count=24):
    draw = random.Random(name)

    def samples(factor):
        return [typical * factor * draw.uniform(0.93, 1.07) for _ in range(count)]

    lists = {"old": samples(1), "old_again": samples(1), "new": samples(1 + change)}
    return Measurement(kind=kind, name=name, unit=unit, change=change, limit=0.15, outcome=outcome, **lists)


def comparison(**fields):
    """With no `fields`, it found nothing."""
    defaults = {
        "old": Side(image="team/chat:r1", id="sha256:" + "1" * 64, vllm_version="0.31.0"),
        "new": Side(image="team/chat:r2", id="sha256:" + "2" * 64, vllm_version="0.32.0"),
        "model": "team/model",
    }
    return Comparison(**{**defaults, **fields})


def regression():
    draw = random.Random(0)
    differences = [[draw.gauss(0, spread) for _ in range(24)] for spread in (0.01, 0.2)]
    return comparison(
        findings=[
            Finding(kind="packages", name="torch", old="2.9.0", new="2.10.0", outcome="changed"),
            Finding(kind="speed", name="first-token", old=0.2, new=0.28, detail="It takes 40% longer."),
            Finding(kind="metrics", name="vllm:num_requests_waiting", old="gauge"),
        ],
        measurements=[
            measurement("first-token", 0.2, 0.4, "worse"),
            measurement("throughput", 80, 0.02, "noisy", unit="tokens/s"),
            measurement("peak", 2100, 0.01, "same", kind="memory", unit="MB", count=1),
        ],
        answers=[
            AnswerPair(name="sum", prompt="2+2=", old="4", new="4", is_same=True, differences=differences[0]),
            AnswerPair(
                name="capital",
                prompt="Name the capital of France.",
                old="It is Paris.",
                new="It is Lyon.",
                is_same=False,
                differences=differences[1],
            ),
        ],
        logprob_limit=0.05,
    )


def in_browser(page, *flags):
    """Chromium gets only this file, and can resolve no name."""
    offline = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    # Its sandbox needs rights that root and containers do not give it.
    plain = ["--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"]
    with tempfile.TemporaryDirectory() as profile:
        command = ["chromium", *offline, *plain, f"--user-data-dir={profile}", *flags, page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


class _TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in _WITHOUT_END_TAG:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def tree_of(html):
    parser = _TreeParser()
    parser.feed(html[html.index("<html") :].strip())
    return parser.builder.close()


def text_of(element):
    return " ".join("".join(element.itertext()).split())
