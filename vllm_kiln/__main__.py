from vllm_kiln.cli.main import run

run()
