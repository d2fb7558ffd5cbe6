"""A KV connector whose transfers end only when a test says so."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

REMOTE_TOKENS = 32


class Metadata(KVConnectorMetadata):
    pass


class HeldTransfers(KVConnectorBase_V1):
    """A request's id says what it does: `receiver` loads blocks, and `sender` holds them once finished."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.outputs = []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (REMOTE_TOKENS, True) if "receiver" in request.request_id else (0, False)

    def request_finished(self, request, block_ids):
        return "sender" in request.request_id, None

    def update_connector_output(self, connector_output):
        self.outputs.append(connector_output)

    def build_connector_meta(self, scheduler_output):
        return Metadata()

    def _do_nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _do_nothing
    save_kv_layer = wait_for_save = _do_nothing
