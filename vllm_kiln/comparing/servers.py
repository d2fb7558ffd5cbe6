"""Start an image's server for a comparison, and say whose it was when one is lost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vllm_kiln._util.cache import Log
from vllm_kiln._util.plugin import flag_value
from vllm_kiln.comparing.contenders import Role
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.proving.questions import CheckError
from vllm_kiln.proving.server import Server, ServerLostError
from vllm_kiln.proving.setup import SmokeSetup


class LostError(Exception):
    """One image's server did not start, died, or ran out of time."""

    def __init__(self, role: Role, cause: CheckError, *, had_started: bool) -> None:
        super().__init__(
            f"The {role} image's server {'stopped' if had_started else 'did not start'}: {cause}."
        )
        self.role = role
        self.has_refused_to_start = isinstance(cause, ServerLostError) and cause.died and not had_started
        self.is_inconclusive = cause.inconclusive


@dataclass(frozen=True)
class Running:
    role: Role
    setup: SmokeSetup
    start_seconds: float
    _server: Server

    @contextmanager
    def asked(self) -> Iterator[Server]:
        try:
            yield self._server
        except CheckError as error:
            raise LostError(self.role, error, had_started=True) from None


@contextmanager
def serving(
    engine: Engine, role: Role, setup: SmokeSetup, memory_limit: int | None, log: Log
) -> Iterator[Running]:
    engine.site.progress.activity(f"starting the {role} image")
    with created(engine, replace(setup.server_launch(), memory_limit=memory_limit)) as container:
        api_key = flag_value(setup.all_arguments, "--api-key") or ""
        server = Server(container, Deadline(setup.options.timeout), api_key, setup.injection.python)
        try:
            started = time.monotonic()
            try:
                server.start()
            except CheckError as error:
                raise LostError(role, error, had_started=False) from None
            yield Running(role, setup, time.monotonic() - started, server)
        finally:
            log.write(f"--- the {role} image's server ---\n{container.logs()}")
