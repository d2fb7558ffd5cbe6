"""Failures that have been seen before, by what other programs leave in a log."""

import re

CLONE3_REMEDY = (
    "The seccomp profile of Docker before 20.10.10 refuses the clone3 call, with which newer images start "
    "threads. Upgrade the engine and runc, or give dockerd a current default profile (--seccomp-profile)."
)
GPU_HOOK_REMEDY = (
    "Install the NVIDIA Container Toolkit on the host, then restart the engine. If `nvidia-ctk cdi list` shows no "
    "card, run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)
_THREADS_REFUSED = (
    r"can't start new thread|(failed to spawn|can't spawn worker) thread"
    r"|pthread_create failed|thread failed to start"
)
_OTHER_ARCHITECTURE = r"[Ee]xec format error"
_EMULATOR_REMEDY = (
    "The image is for another architecture. Use a host of that architecture, or give the engine's host an "
    "emulator, such as Debian's qemu-user-static."
)
NO_ROUTE = re.compile(
    r"Temporary failure (resolving|in name resolution)|Could(n't| not) (resolve|connect)|Network is unreachable"
    r"|No route to host|Unable to connect to|Connection timed out|Timeout was reached"
)
BY_EXIT_CODE = {
    132: "The image uses instructions that this CPU lacks. Run it on the CPU that it was built for.",
    135: "Shared memory ran out: Docker gives a container 64 MB. Run with `--shm-size 4g`. `serve` and `smoke` "
    "pass that for cards or several workers, and hardware.shared_memory in the device file sets more.",
    137: "Memory ran out. Give the engine more, stop other containers, or use a smaller --model.",
}
# The host, the flags or the model are at fault, whatever the image.
_OF_THE_RUN = {
    r"out of memory|can(no|')t allocate memory|bad_alloc|MemoryError|exit code 137": BY_EXIT_CODE[137],
    r"Bus error|SIGBUS|/dev/shm.{0,200}(space|insufficient)|(space|insufficient).{0,200}/dev/shm"
    r"|creating shared memory segment|exit code 135": BY_EXIT_CODE[135],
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
    r"Illegal instruction|SIGILL|exit code 132": BY_EXIT_CODE[132],
    _OTHER_ARCHITECTURE: _EMULATOR_REMEDY,
    _THREADS_REFUSED: CLONE3_REMEDY,
    r"port is already allocated|address already in use": "The port is taken. Choose another with --port.",
    r"cannot assign requested address": "--host must be one of this machine's addresses, or 0.0.0.0.",
    r"GatedRepoError|RepositoryNotFoundError|Invalid repository ID": (
        "The hub does not hand out that model. Check its name, and export HF_TOKEN if it is gated or private."
    ),
    r"LocalEntryNotFoundError|couldn't connect to '": (
        "The container cannot reach the model's hub. Set HF_ENDPOINT or a proxy, or give --model a folder."
    ),
}
_OTHERS = {
    r"(get_mempolicy|set_mempolicy|mbind|numa_\w+)\b.{0,200}(not permitted|errno: 1\b)": (
        "The engine refused a NUMA call. Allow it with `--cap-add SYS_NICE` (and a seccomp profile that permits "
        "migrate_pages), or turn binding off with `-e VLLM_CPU_OMP_THREADS_BIND=nobind`."
    ),
    r"driver.{0,40}(too old|is insufficient|version mismatch|not compatible)|unsatisfied condition: cuda"
    r"|unsupported (display driver|toolchain)": (
        "The host's driver is older than the image's runtime. Upgrade the driver, or build on a base made for "
        "it. `doctor` shows the driver's version."
    ),
    r"Could not load this library: \S*/torch(audio|codec)/": (
        "That torchaudio or torchcodec is built for another torch; the default index has only CUDA's. Add "
        'python.exclude = ["torchaudio", "torchcodec"] to the device, or use an index that has CPU builds.'
    ),
    r"could not select device driver|discover GPU vendor from CDI|unresolvable CDI devices": GPU_HOOK_REMEDY,
}


def remedies_for(text: str) -> list[str]:
    known = _OF_THE_RUN | _OTHERS
    return [remedy for pattern, remedy in known.items() if re.search(pattern, text, re.IGNORECASE)]


def blames_the_run(text: str) -> bool:
    return any(re.search(pattern, text, re.IGNORECASE) for pattern in _OF_THE_RUN)


def host_remedy(log: str) -> str:
    """For the faults of the host that stop a build as well, or nothing."""
    known = {_THREADS_REFUSED: CLONE3_REMEDY, _OTHER_ARCHITECTURE: _EMULATOR_REMEDY}
    return next((remedy for pattern, remedy in known.items() if re.search(pattern, log)), "")
