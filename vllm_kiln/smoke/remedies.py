"""Failures that have been seen before, by what they leave in a log or a check's detail."""

from __future__ import annotations

import re

_REMEDIES = {
    r"(lack|out) of memory|can(no|')t allocate memory|bad_alloc|MemoryError|exit(ed with)? code 137": (
        "Memory ran out. Give the engine more, stop other containers, or use a smaller --model."
    ),
    r"Bus error|SIGBUS|/dev/shm.*(space|insufficient)|(space|insufficient).*/dev/shm": (
        "Shared memory ran out: Docker gives a container 64 MB. Serve with `--shm-size 4g`. The smoke test "
        "does that when it is given `-- --tensor-parallel-size N`."
    ),
    r"KV cache is needed|larger than the maximum number of tokens|No available memory for the cache": (
        "The KV cache cannot hold the model's whole context. Add `-- --max-model-len 2048`."
    ),
    r"max_model_len \(\d+\) is greater than|maximum context length is": (
        "The context's length does not fit. Set --max-model-len between 256 and the model's own limit."
    ),
    r"unrecognized arguments|error: argument ": (
        "vLLM refused a flag. Check those after `--`, and the device file's [serve] and [smoke] args."
    ),
    r"pass the argument `trust_remote_code=True`": (
        "The model runs code of its own. If you trust it, add `-- --trust-remote-code`."
    ),
    r"architectures? .* (are|is) not supported|does not recognize this architecture": (
        "This image's vLLM or transformers does not know the model's architecture. Choose another --model."
    ),
    r"Illegal instruction|SIGILL|exit(ed with)? code 132": (
        "The image uses instructions that this CPU lacks. Run it on the CPU that it was built for."
    ),
    r"exec format error": "The image is for another architecture. Test it on a host of that architecture.",
    r"can't start new thread|pthread_create failed": (
        "Threads cannot start. Docker before 20.10.10 refuses the clone3 call: upgrade the engine."
    ),
    r"the deadline of [\d.]+ s passed": "If the log shows a server that was only slow, raise --timeout.",
    r"differ from float32 transformers": (
        "The server computes something else than the model does. Suspect a kernel, a patch, or a flag that "
        "changes the numbers (quantisation, the KV cache's dtype); `-- --dtype float32` rules out rounding."
    ),
}


def remedies_for(text: str) -> list[str]:
    return [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text, re.IGNORECASE)]
