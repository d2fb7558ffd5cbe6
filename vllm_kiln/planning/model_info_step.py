"""The step that fills vLLM's model-information cache. The plugin's model_info.py reads what it stores."""

from vllm_kiln.devices.variables import quoted
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.order import MODEL_INFO
from vllm_kiln.planning.plugin_files import scripts
from vllm_kiln.planning.steps import Command

_FOLDER = "/opt/kiln/modelinfos"
# They decide what vLLM imports. With all of the device's variables, any edit of them would run the step again.
_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONPATH", "VLLM_PLUGINS")
_SPECIAL_IN_A_SHELL = '"$\\`'


def model_info_steps(inputs: ImageInputs) -> list[Command]:
    """The portable kernels inspect a model in the server's own process. An accelerator's driver forbids that."""
    spec = inputs.device.spec
    has_own_kernels = spec.hardware.name or spec.kernels.instruction_sets
    inspects_apart = has_own_kernels and not spec.serve.portable
    # A rehearsal is portable too, but it is there to try the real image's steps.
    if not (inspects_apart or inputs.device.rehearsal):
        return []
    variables = [
        f"{name}={quoted(spec.env[name], _SPECIAL_IN_A_SHELL)}" for name in _VARIABLES if name in spec.env
    ]
    files = {
        **scripts("fill_model_info.py"),
        "model_circumstances.py": inputs.plugin["vllm_kiln_plugin/model_circumstances.py"],
    }
    command = ["sh", "-c", " ".join(["env", *variables, "python -B /inputs/fill_model_info.py", _FOLDER])]
    return [Command(MODEL_INFO, command, files, changes_python=False, watched=(_FOLDER,))]
