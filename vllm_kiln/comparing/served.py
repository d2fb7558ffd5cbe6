"""Compare two images that this host can serve: their answers, their names and their figures."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vllm_kiln.comparing import names, noise, numbers
from vllm_kiln.comparing.answers import judge_answers, pairs_to_show
from vllm_kiln.comparing.contenders import Role
from vllm_kiln.comparing.noise import Figure, Trial
from vllm_kiln.comparing.parsers import parser_prompts, with_constraints
from vllm_kiln.comparing.prompts import Prompt, PromptSet
from vllm_kiln.comparing.replies import Replies, ask_all
from vllm_kiln.comparing.rounds import Round, Seat
from vllm_kiln.comparing.servers import LostError
from vllm_kiln.errors import first_few
from vllm_kiln.evidence.comparisons import NOT_COMPARED, Finding
from vllm_kiln.proving.server import Server
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.proving.verdicts import engine_config

_MOST_ROUNDS = 3
# float32, and room for the copy that loading makes.
_FLOAT32_BYTES_PER_PARAMETER = 6


@dataclass
class _Seen:
    """What one server said."""

    replies: Replies
    metrics: names.Metrics
    routes: set[str]
    dtype: str


@dataclass
class ServedComparison:
    round: Round
    prompt_set: PromptSet
    skipped: list[str] = field(default_factory=list)
    _prompts: list[Prompt] = field(default_factory=list)
    _seen: list[_Seen] = field(default_factory=list)

    def run(self) -> dict[str, Any]:
        """Return the fields of the `Comparison`."""
        measured = self._measure()
        old, new, old_again = self._seen
        finer = None
        if numbers.may_hide_an_error(old.replies, new.replies, old.dtype):
            finer = self._ask_in_finer_dtype()
        judged = numbers.judge_numbers(old.replies, old_again.replies, new.replies, old.dtype, finer)
        measurements = [noise.measure(figure, rounds) for figure, rounds in measured.items()]
        findings = [
            *self._unanswered(old.replies),
            *judge_answers(self._prompts, old.replies, old_again.replies, new.replies, judged.limit),
            *filter(None, [judged.finding]),
            *names.judge_metrics(old.metrics, old_again.metrics, new.metrics),
            *names.judge_routes(old.routes, new.routes),
            *(noise.as_finding(entry) for entry in measurements if entry.outcome != "same"),
        ]
        if unmeasured := [figure.name for figure in noise.FIGURES if figure not in measured]:
            self.skipped.append(f"Not all three servers gave these figures: {', '.join(unmeasured)}.")
        return {
            "findings": findings,
            "measurements": measurements,
            "answers": pairs_to_show(self._prompts, old.replies, new.replies),
            "logprob_limit": round(judged.limit, 5),
            "skipped": self.skipped,
        }

    def _measure(self) -> dict[Figure, list[list[Trial]]]:
        """The first round also asks the prompts. Further rounds repeat only what looks worse."""
        measured = defaultdict(list)
        wanted = list(noise.FIGURES)
        for number in range(_MOST_ROUNDS):
            for figure, trials in self.round.run(wanted, None if number else self._question).items():
                measured[figure].append(trials)
            wanted = [figure for figure, rounds in measured.items() if noise.is_suspected(figure, rounds)]
            if not wanted:
                break
            if number + 1 < _MOST_ROUNDS:
                suspected = ", ".join(figure.name for figure in wanted)
                self.round.engine.site.progress.note(
                    f"Measuring again with new servers, to be sure of: {suspected}"
                )
        return dict(measured)

    def _question(self, seat: Seat) -> None:
        with seat.running.asked() as server:
            if seat.place == 0:
                self._choose_prompts(server, seat.running.setup)
            is_old_again = seat.place == 2
            role = seat.running.role
            replies = self._ask_again(server) if is_old_again else self._ask(server, role, self._prompts)
            routes = names.working_routes(server, self._seen[0].routes if self._seen else ())
            metrics = names.metrics_in(names.metrics_page(server))
            self._seen.append(_Seen(replies, metrics, routes, engine_config(server.processes()).dtype or ""))

    def _choose_prompts(self, server: Server, setup: SmokeSetup) -> None:
        """The old image says which parsers there are, since its clients rely on them."""
        if not setup.continues_text:
            self.skipped.append(
                f"Answers were not compared, because {setup.model.name} does not continue a text."
            )
            return
        for_parsers, skipped = parser_prompts(server, server.flags(setup.all_arguments))
        taken = {prompt.name for prompt in self.prompt_set.prompts}
        self._prompts = [
            *self.prompt_set.prompts,
            *(prompt for prompt in for_parsers if prompt.name not in taken),
        ]
        self.skipped += skipped

    def _ask(self, server: Server, role: Role, prompts: list[Prompt], *, in_turn: bool = True) -> Replies:
        def show(done: int) -> None:
            self.round.engine.site.progress.activity(
                f"asking the {role} image, prompt {done + 1} of {len(prompts)}"
            )

        return ask_all(server, with_constraints(prompts, server), show, in_turn=in_turn)

    def _ask_again(self, server: Server) -> Replies:
        """Where the two images differ, the old one answers in batches, which shows how much it varies by itself."""
        old, new = (seen.replies for seen in self._seen)
        differing = [prompt for prompt in self._prompts if old[prompt.name] != new[prompt.name]]
        return old | self._ask(server, "old", differing, in_turn=False)

    def _unanswered(self, old: Replies) -> list[Finding]:
        """What the old image refuses cannot show a regression."""
        refused = [name for name, reply in old.items() if reply.message.refusal]
        if not refused:
            return []
        sentence = (
            f"The old image refuses {first_few(refused, 5)}. It said: {old[refused[0]].message.refusal}"
        )
        if all(prompt.name in refused for prompt in self.prompt_set.prompts):
            return [Finding(kind="start", name=NOT_COMPARED, detail=sentence)]
        self.skipped.append(sentence)
        return []

    def _ask_in_finer_dtype(self) -> numbers.FinerRun | None:
        """bfloat16's rounding is as large as a 2% error in attention, and most of the code is the same in any dtype."""
        old = self.round.old
        # An accelerator's float32 is no more exact than its float16, and needs twice the memory.
        dtype = "float16" if old.placement.wiring.cards else "float32"
        needed = old.traits["parameters"] * _FLOAT32_BYTES_PER_PARAMETER
        if dtype == "float32" and needed > (self.round.machine.free_memory() or needed):
            self.skipped.append(
                "An error as small as bfloat16's rounding would be missed: float32 does not fit."
            )
            return None
        prompts = [
            Prompt(prompt.name, prompt.body, prompt.max_tokens)
            for prompt in self._prompts
            if prompt.takes_likeliest_token
        ]
        roles: tuple[Role, ...] = ("old", "new")
        replies = {}
        try:
            for role in roles:
                with self.round.serving(role, dtype) as running, running.asked() as server:
                    replies[role] = self._ask(server, role, prompts)
        except LostError as error:
            self.skipped.append(
                f"An error as small as bfloat16's rounding would be missed. In {dtype}: {error}"
            )
            return None
        return numbers.FinerRun(dtype, replies["old"], replies["new"])
