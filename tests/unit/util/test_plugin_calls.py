"""The plugin's code runs in the caller's process, and must leave no trace there."""

import warnings
from concurrent.futures import ThreadPoolExecutor

from vllm_kiln._util.plugin import call_plugin

# Python warns of the escape as it parses this.
HOOK = 'patch = PatchSet(reason="\\d{}")\n@patch.wrap("vllm.core:step")\ndef step(): ...\n'


def test_threads_get_their_own_answers_and_nothing_is_printed_or_warned_of(tmp_path, capfd, recwarn):
    def reason(number):
        file = tmp_path / f"fix{number}.py"
        file.write_text(HOOK.format(number))
        return call_plugin("patch_report", ["describe", str(file)])["patches"][0]["reason"]

    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reason, range(40))) == [f"\\d{number}" for number in range(40)]
    assert warnings.filters == filters
    assert recwarn.list == []
    assert tuple(capfd.readouterr()) == ("", "")
