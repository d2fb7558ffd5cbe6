"""Containers which have no network unless they ask for one, and end with the code that started them."""

import json
import posixpath
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound

from vllm_kiln._util.files import is_plain_path, is_program
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.launch import Launch, host_settings
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.remedies import remedies_for
from vllm_kiln.oci.tars import Entry, as_file, blocks_of, file_header, folder_header, read_entries, tar_stream

# Most containers end within seconds, so they are asked often at first.
_FIRST_PAUSE_SECONDS = 0.03
_LONGEST_PAUSE_SECONDS = 0.2
_LOG_LINES = 20_000
_LONGEST_TAIL = 16 << 20


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time that the block takes does not count."""
        remaining = self.remaining
        try:
            yield
        finally:
            self._end = time.monotonic() + remaining


@dataclass(frozen=True)
class Output:
    """What a command printed. `exit_code` is None if it did not run to its end."""

    exit_code: int | None
    stdout: str = ""
    stderr: str = ""
    started: bool = True
    """False if the engine could not run the command at all."""

    def printed_json(self) -> Any:
        """The last JSON value that starts a line, or None. Libraries print their own lines around it."""
        for start in reversed(list(re.finditer(r"^[{\[]", self.stdout, re.MULTILINE))):
            with suppress(ValueError):
                return json.JSONDecoder().raw_decode(self.stdout, start.start())[0]
        return None

    def last_words(self) -> str:
        lines = (self.stderr.strip() or self.stdout.strip() or "no output").splitlines()
        return f"exit code {self.exit_code}, {lines[-1][:300]}"


class Container:
    def __init__(self, engine: Engine, name: str, keep: bool = False) -> None:
        self._api = engine.api
        self.keep = keep
        self.name = name

    def start(self) -> str:
        """Start it. If the image's command cannot be run at all, return the engine's reason."""
        try:
            self._api.start(self.name)
        except APIError as error:
            if self._state()["ExitCode"] not in (126, 127):
                if remedies := remedies_for(str(error.explanation)):
                    problem = f"The engine cannot start the container: {error.explanation}"
                    raise UnavailableError(problem, "\n".join(remedies)) from None
                raise
            return str(error.explanation)
        return ""

    def stream(self, on_error_output: Callable[[bytes], object]) -> Iterator[bytes]:
        """Start it, and yield its standard output until it ends."""
        frames = self._api.attach(self.name, stream=True, demux=True)
        try:
            if reason := self.start():
                on_error_output(reason.encode())
                return
            for output, error_output in frames:
                if error_output:
                    on_error_output(error_output)
                if output:
                    yield output
        finally:
            frames._response.close()  # The stream's own `close` does not work over ssh.

    def exit_code(self) -> int | None:
        state = self._state()
        return None if state["Running"] else int(state["ExitCode"])

    def ran_out_of_memory(self) -> bool:
        return bool(self._state()["OOMKilled"])

    def wait(self, deadline: Deadline) -> int | None:
        pause = _FIRST_PAUSE_SECONDS
        while (code := self.exit_code()) is None and deadline.remaining:
            time.sleep(pause)
            pause = min(pause * 1.02, _LONGEST_PAUSE_SECONDS)
        return code

    def signal(self, name: str) -> None:
        try:
            self._api.kill(self.name, name)
        except APIError:
            if self.exit_code() is None:
                raise

    def logs(self, *, stdout: bool = True, stderr: bool = True) -> str:
        return _text(self._api.logs(self.name, stdout=stdout, stderr=stderr, tail=_LOG_LINES))

    def health_command(self) -> list[str]:
        config = self._api.inspect_container(self.name)["Config"]
        kind, *command = (config.get("Healthcheck") or {}).get("Test") or ["NONE"]
        return {"CMD": command, "CMD-SHELL": ["/bin/sh", "-c", *command]}.get(kind, [])

    def variable(self, name: str) -> str:
        entries: Sequence[str] = self._api.inspect_container(self.name)["Config"].get("Env") or ()
        return dict(entry.partition("=")[::2] for entry in entries).get(name, "")

    @contextmanager
    def connected_to(self, command: Sequence[str]) -> Iterator[socket.socket]:
        """Run a command inside. The socket takes its input, and gives its output in the engine's frames."""
        handle = self._api.exec_create(self.name, list(command), stdin=True)
        stream = self._api.exec_start(handle, socket=True)
        connection = getattr(
            stream, "_sock", stream
        )  # Except with TLS, the SDK gives a file that only reads.
        try:
            yield connection
        finally:
            stream._response.close()
            connection.close()

    def execute(
        self,
        command: Sequence[str],
        deadline: Deadline,
        environment: Mapping[str, str] | None = None,
    ) -> Output:
        """Run a command inside. The engine has no time limit for that, so a thread does the waiting."""
        results: list[Output | Exception] = []

        def run() -> None:
            try:
                handle = self._api.exec_create(self.name, list(command), environment=dict(environment or {}))
                stdout, stderr = self._api.exec_start(handle, demux=True)
                results.append(
                    Output(self._api.exec_inspect(handle)["ExitCode"], _text(stdout), _text(stderr))
                )
            except APIError as error:  # Most often, the container has stopped.
                results.append(Output(None, stderr=str(error.explanation)))
            except Exception as error:
                results.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(deadline.remaining)
        result = results[0] if results else Output(None)
        if isinstance(result, Exception):
            raise result
        return result

    def read_file(self, path: str) -> bytes | None:
        for _, content in self._entries(path):
            return content.read() if content else None
        return None

    def read_tree(self, path: str) -> Iterator[tuple[str, bytes]]:
        """The path and the end of each regular file at or under `path`."""
        with suppress(APIError):
            for header, content in self._entries(path):
                if content:
                    tail = b""
                    for block in blocks_of(content):
                        tail = (tail + block)[-_LONGEST_TAIL:]
                    yield posixpath.join(posixpath.dirname(path.rstrip("/")), header.name), tail

    def copy_out(self, path: str, folder: Path) -> None:
        """Write the regular files of that folder into `folder`, under its name. An absent one has none."""
        for header, content in self._entries(path):
            if content and is_plain_path(header.name):
                target = folder / header.name
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    file.writelines(blocks_of(content))

    def _entries(self, path: str) -> Iterator[Entry]:
        try:
            chunks, _ = self._api.get_archive(self.name, path)
        except NotFound:
            return
        yield from read_entries(as_file(chunks))

    def _state(self) -> dict[str, Any]:
        return dict(self._api.inspect_container(self.name)["State"])


@contextmanager
def created(engine: Engine, launch: Launch, *, keep: bool = False) -> Iterator[Container]:
    # Named before it exists, so that an interrupt in the middle of the request leaves nothing behind.
    name = f"kiln-{launch.purpose}-{uuid.uuid4().hex[:12]}"
    container = Container(engine, name, keep)
    with engine.temporary("container", name, is_kept=lambda: container.keep):
        try:
            _create(engine, name, launch.with_copies() if engine.traits.is_remote else launch)
        except APIError:
            if engine.traits.is_remote or launch.with_copies() == launch:
                raise
            # The engine may lack the right to these folders, or the tool may run in a container.
            _create(engine, name, launch.with_copies())
        yield container


def run_to_end(engine: Engine, launch: Launch, seconds: float) -> Output:
    with created(engine, launch) as container:
        if reason := container.start():
            return Output(127, stderr=reason, started=False)
        code = container.wait(Deadline(seconds))
        return Output(code, container.logs(stderr=False), container.logs(stdout=False))


def read_image_file(engine: Engine, image_id: str, path: str) -> bytes | None:
    with created(engine, Launch(image_id, "read", (), entrypoint="never-started")) as container:
        return container.read_file(path)


def _create(engine: Engine, name: str, launch: Launch) -> None:
    api = engine.api
    published = launch.published
    settings = host_settings(launch, engine.traits)
    annotations = settings.pop("annotations")
    api.create_container(
        launch.image_id,
        list(launch.arguments),
        name=name,
        platform=launch.platform if launch.platform and engine.traits.has_containerd_store else None,
        user=launch.user or None,
        entrypoint=[launch.entrypoint] if launch.entrypoint else None,
        environment={**launch.wiring.environment, **launch.environment},
        ports=[published.container_port] if published else None,
        labels={"io.vllm-kiln.purpose": launch.purpose},
        healthcheck={"test": ["NONE"]} if launch.entrypoint else None,
        host_config=api.create_host_config(**settings)
        | ({"Annotations": annotations} if annotations else {}),
        use_config_proxy=published is not None,
    )
    if launch.copies:
        size = sum(path.stat().st_size for _, path in _copied(launch))
        engine.site.progress.activity(f"sending {size / 1e6:.0f} MB to the engine")
        api.put_archive(name, "/", tar_stream(_copied_entries(launch)))


def _copied(launch: Launch) -> Iterator[tuple[str, Path]]:
    """Each file and folder, with its name in the container."""
    for target, source in launch.copies.items():
        for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
            inside = path.relative_to(source)
            is_hidden = any(part.startswith(".") for part in inside.parts)
            if (path.is_file() or path.is_dir()) and (launch.copies_hidden_files or not is_hidden):
                yield str(Path(target, inside)).lstrip("/"), path


def _copied_entries(launch: Launch) -> Iterator[Entry]:
    for name, path in _copied(launch):
        if path.is_dir():
            yield folder_header(name), None
        else:
            with path.open("rb") as content:
                yield file_header(name, path.stat().st_size, 0o755 if is_program(path) else 0o644), content


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")
