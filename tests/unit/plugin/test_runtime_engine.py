import asyncio
import functools
import inspect
import sys
from types import ModuleType

import pytest

from vllm_kiln_plugin.runtime import NotNeeded, PatchError, PatchSet, recheck

SOURCE = """
def plain(x, y=0): return [x]
LIMIT = 1
class Base:
    def inherited(self): return []
class Thing(Base):
    @staticmethod
    def static(x): return [x]
    @classmethod
    def made(cls): return [cls]
    @property
    def size(self): return [self._size]
    @size.setter
    def size(self, size): self._size = size
    async def fetch(self): return []
"""


def ours(original, *args, **kwargs):
    return [*original(*args, **kwargs), "ours"]


@pytest.fixture
def module(monkeypatch):
    def make(name, source):
        made = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, made)
        exec(source, vars(made))
        return made

    return make


@pytest.fixture
def target(module):
    return module("target", SOURCE)


@pytest.fixture
def patch():
    made = PatchSet()
    yield made
    made.undo()


def test_wrappers_keep_their_name_signature_and_kind_and_can_be_undone(target, patch):
    thing = target.Thing()
    before = dict(vars(target.Thing))
    for name in ("static", "made", "size", "inherited"):
        patch.wrap(f"target:Thing.{name}")(ours)

    @patch.wrap("target:Thing.fetch", signature="(self)")
    async def fetch(original, self):
        return [*await original(self), "ours"]

    patch.apply()
    patch.apply()
    thing.size = 3
    child = type("Child", (target.Thing,), {})
    results = [thing.static(1), child.made(), thing.size, thing.inherited(), asyncio.run(thing.fetch())]
    assert results == [[1, "ours"], [child, "ours"], [3, "ours"], ["ours"], ["ours"]]
    assert target.Base().inherited() == []
    assert inspect.iscoroutinefunction(thing.fetch)
    assert thing.static.__name__ == "static"
    assert str(inspect.signature(thing.static)) == "(x)"
    assert all(type(vars(target.Thing)[name]) is type(member) for name, member in before.items())
    patch.undo()
    assert dict(vars(target.Thing)) == before
    assert patch.state == "armed"


def test_copies_are_rebound_but_equal_constants_are_not(target, module, patch):
    early = module("early", "from target import plain as renamed\nONE = 1")
    original = target.plain
    patch.wrap("target:plain", signature="(x, y=0)")(ours)
    patch.on_import("target")(lambda module, changes: changes.set(module, "LIMIT", 2))
    patch.apply()
    late = module("late", "from target import plain")
    assert early.renamed(1) == [1, "ours"]
    assert early.ONE == 1
    assert target.LIMIT == 2
    patch.undo()
    assert early.renamed == original
    assert late.plain == original
    assert target.plain == original
    assert target.LIMIT == 1


@pytest.mark.parametrize(
    ("need", "error", "detail"),
    [
        ("target:plain(x)", None, r"target:plain has the signature \(x, y\), .* written for \(x\)"),
        ("target:Thing.gone", None, "target:Thing.gone is missing"),
        ("target:LIMIT", KeyError("card"), "KeyError: 'card'"),
    ],
)
def test_a_failure_leaves_nothing_behind(target, patch, need, error, detail):
    before = dict(vars(target))
    patch.wrap("target:plain")(ours)

    @patch.on_import("target", needs=[need])
    def adjust(module, changes):
        changes.set(module, "added", 1)
        raise error

    with pytest.raises(PatchError, match=detail):
        patch.apply()
    assert vars(target) == before
    assert patch.state == "failed"


def test_a_set_that_is_not_needed_is_rolled_back(target, patch):
    patch.wrap("target:plain")(ours)

    @patch.on_import("target")
    def adjust(module, changes):
        raise NotNeeded("no card")

    patch.apply()
    assert target.plain(1) == [1]
    assert patch.state == "not-needed"
    assert patch.detail == "no card"


@pytest.mark.parametrize("vendor_first", [True, False])
@pytest.mark.parametrize(
    "vendor",
    [
        "def theirs(x, y=0): return [x, 'theirs']",
        "def theirs(*args, **kwargs): return [*plain(*args, **kwargs), 'theirs']",
        "@functools.wraps(plain)\ndef theirs(x, y=0): return [*plain(x), 'theirs']",
    ],
)
def test_ours_ends_up_after_the_vendors_exactly_once(target, module, patch, vendor, vendor_first):
    patch.wrap("target:plain", signature="(x, y)")(ours)
    if not vendor_first:
        patch.apply()
    consumer = module("consumer", "from target import plain")
    module("vendor", f"import functools, target\nfrom target import plain\n{vendor}\ntarget.plain = theirs")
    if vendor_first:
        patch.apply()
    recheck()
    recheck()
    assert target.plain(1) == [1, "theirs", "ours"]
    assert vendor_first or consumer.plain is target.plain
    patch.undo()
    assert target.plain(1) == [1, "theirs"]


def test_a_replaced_class_or_module_is_patched_again(target, module, patch):
    patch.wrap("target:Thing.inherited")(ours)
    patch.apply()
    target.Thing = type("Theirs", (target.Thing,), {"inherited": lambda self: ["theirs"]})
    recheck()
    assert target.Thing().inherited() == ["theirs", "ours"]
    again = module("target", SOURCE)
    recheck()
    assert again.Thing().inherited() == ["ours"]


def test_a_vendors_other_signature_fails_the_set(target, patch):
    patch.wrap("target:plain", signature="(x, y)")(ours)
    patch.apply()
    target.plain = lambda z: []
    with pytest.raises(SystemExit, match=r"signature \(z\)"):
        recheck()
    assert patch.state == "failed"


def test_two_sets_share_a_target_and_come_off_in_any_order(target, patch):
    other = PatchSet()
    patch.wrap("target:plain")(ours)
    other.wrap("target:plain")(functools.partial(ours))
    patch.apply()
    other.apply()
    recheck()
    assert target.plain(1) == [1, "ours", "ours"]
    patch.undo()
    assert target.plain(1) == [1, "ours"]
    other.undo()
    assert target.plain(1) == [1]
