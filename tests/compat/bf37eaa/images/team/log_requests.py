from vllm_kiln_plugin.runtime import PatchSet

patch = PatchSet(reason="Log each request", versions={"vllm": "==0.36.*"}, processes=["engine-core"])


@patch.wrap("vllm.v1.core.sched.scheduler:Scheduler.add_request", signature="(self, request)")
def log_request(original, self, request):
    print("scheduling", request.request_id, flush=True)
    return original(self, request)
