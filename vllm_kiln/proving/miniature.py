"""Serve a small seeded model of a real one's architecture, and have transformers score its answers."""

import json
import re
import string
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import file_sha256, value_sha256
from vllm_kiln._util.paths import in_image_script
from vllm_kiln._util.tables import Record
from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Deadline, Output, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.evidence.records import Check, failed, failures, skipped
from vllm_kiln.proving import questions
from vllm_kiln.proving.companions import with_other_model
from vllm_kiln.proving.front_end import Reading
from vllm_kiln.proving.questions import CheckError
from vllm_kiln.proving.reference import PLAIN_TORCH, compare_with_reference
from vllm_kiln.proving.server_checks import ServerChecks
from vllm_kiln.proving.setup import OFFLINE, SmokeSetup
from vllm_kiln.proving.smoke import serve_and_check

CHECK = "miniature"
# None of these is a chat: the front end has tested the template.
_ASKED = ("health", "platform", "completion", "concurrency", "long-prompt")
_CONTEXT = 1024
# In half precision, rounding sends some tokens to another expert, and that would look like a fault.
_ARGUMENTS = ("--dtype", "float32", "--max-model-len", str(_CONTEXT))
_KV_CACHE_BYTES = 128 << 20
_SIZES_ITS_CACHE_IN_BYTES = (0, 23)
_VOCABULARY = 512
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # As a byte-level vocabulary writes it.
_MADE_IN = "/tmp/miniature"
_DESCRIPTION = "miniature.json"


class Miniature(Record):
    architecture: str = ""
    layers: int = 0
    parameters: int = 0
    obstacle: str = ""
    """Why there is none."""

    def __str__(self) -> str:
        size = f"{self.layers} layers, {self.parameters / 1e6:.1f} million seeded parameters"
        return f"a small {self.architecture} ({size})"


def check_miniature(engine: Engine, setup: SmokeSetup, reading: Reading, log: Log) -> Check:
    """`setup` has the real model's small files."""
    if not setup.continues_text:
        return skipped(CHECK, "the reference scores only models that continue a text")
    try:
        miniature, folder = _stored_miniature(engine, setup, reading.transformers)
    except CheckError as error:
        return failed(CHECK, str(error), inconclusive=True)
    if miniature.obstacle:
        return skipped(CHECK, f"no miniature can be made: {miniature.obstacle}")
    if miniature.architecture not in {*reading.architectures, *reading.model_architectures}:
        return skipped(
            CHECK, f"vLLM does not serve the model's text part, {miniature.architecture}, by itself"
        )

    small = _setup_of(engine, setup, folder)
    log.write(f"--- the server with {miniature} ---\n")
    server = serve_and_check(engine, small, log, _ASKED)
    if server.died_at_start:
        return _not_started(server, miniature, log)
    if problems := failures(server.checks):
        detail = f"with {miniature}, {problems[0].name}: {problems[0].detail}"
        return failed(CHECK, detail, inconclusive=problems[0].inconclusive)
    engine.site.progress.activity("scoring the miniature's answers with plain transformers")
    (correctness,) = compare_with_reference(engine, [server], log)
    return correctness.model_copy(update={"name": CHECK, "detail": f"with {miniature}: {correctness.detail}"})


def _setup_of(engine: Engine, real: SmokeSetup, folder: Path) -> SmokeSetup:
    small = with_other_model(engine, real, Model("the miniature", folder.name, folder), ())
    arguments = [*small.options.vllm_arguments, *_ARGUMENTS]
    environment = dict(small.placement.environment)
    # The entrypoint would give the KV cache a share of all the memory.
    if Version(real.manifest.spec.vllm.version or "0").release >= _SIZES_ITS_CACHE_IN_BYTES:
        arguments += ["--kv-cache-memory-bytes", str(_KV_CACHE_BYTES)]
    else:
        environment["VLLM_CPU_KVCACHE_SPACE"] = "1"
    return replace(
        small,
        options=real.options.model_copy(update={"vllm_arguments": tuple(arguments)}),
        placement=replace(small.placement, environment=environment),
    )


def _not_started(server: ServerChecks, miniature: Miniature, log: Log) -> Check:
    setup = server.setup
    last_line = log.text().strip().splitlines()[-1].removeprefix("vllm-kiln: ")[:400]
    if server.loss and server.loss.inconclusive:  # The portable kernels declined it, or memory ran out.
        return skipped(CHECK, f"{miniature} is not served here. {last_line}")
    if not (setup.substitutes_kernels or setup.manifest.spec.serve.portable):
        # An image's own kernels need not offer float32, or such narrow layers.
        return skipped(CHECK, f"the image's kernels do not serve {miniature} in float32: {last_line}")
    # The model's code may be broken, but the cause may also be a size that only the miniature has.
    return failed(CHECK, f"with {miniature}, {server.loss}", inconclusive=True)


def _stored_miniature(engine: Engine, setup: SmokeSetup, transformers: str) -> tuple[Miniature, Path]:
    """Images with the same transformers share it. Its weights are only noise, so any image may make them."""
    script = in_image_script("make_miniature")
    tokenizer = _tokenizer()
    key = value_sha256([file_sha256(setup.model.folder / "config.json"), transformers, script, tokenizer])
    cache = engine.site.cache
    folder = cache.folder("miniatures") / key[:32]
    with suppress(OSError, ValueError):
        if not model_files.problems_in(folder):
            return Miniature.model_validate_json((folder / _DESCRIPTION).read_bytes()), folder

    engine.site.progress.activity("making a miniature")
    job = {"model": setup.model_path, "vocabulary": _VOCABULARY, "folder": _MADE_IN}
    environment = {**OFFLINE, **PLAIN_TORCH, "KILN_JOB": json.dumps(job)}
    launch = Launch(setup.image_id, "miniature", ["-c", script], "python", environment)
    with created(engine, setup.with_model(launch)) as container, cache.scratch() as scratch:
        container.start()
        code = container.wait(Deadline(setup.options.timeout))
        output = Output(code, container.logs(stderr=False), container.logs(stdout=False))
        if code != 0:
            raise CheckError(f"the miniature was not made: {output.last_words()}")
        miniature = Miniature.model_validate(output.printed_json())
        if miniature.obstacle:
            return miniature, folder
        container.copy_out(_MADE_IN, scratch)
        made = scratch / Path(_MADE_IN).name
        files = {
            "tokenizer.json": tokenizer,
            "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
            _DESCRIPTION: miniature.model_dump_json(),
        }
        for name, text in files.items():
            (made / name).write_text(text, encoding="utf-8")
        folder.mkdir(exist_ok=True)
        for file in made.iterdir():  # One by one, so that a damaged copy is mended too.
            file.replace(folder / file.name)
    return miniature, folder


def _tokenizer() -> str:
    """One token for each word of the questions. A real vocabulary would be most of the miniature's size.

    It is a byte-level BPE, because for some architectures transformers reads every tokenizer as one.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    asked = [*questions.long_questions(_CONTEXT // 2, _CONTEXT)]
    for group in questions.QUESTIONS.values():
        asked += group
    words = {_SPACE + word for question in asked for word in re.findall(r"[A-Za-z]+", question.prompt)}
    starts = sorted({word[:length] for word in words for length in range(2, len(word) + 1)})
    tokens = [_SPACE, *string.ascii_letters, *string.digits, *string.punctuation, *starts]
    tokens += [f"{_SPACE}{number}x" for number in range(len(tokens), _VOCABULARY)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(start[:-1], start[-1]) for start in starts]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return str(tokenizer.to_str())
