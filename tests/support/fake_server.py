"""An entrypoint that speaks vLLM's API, and goes wrong in the way that --fault names. It runs in an image.

With no fault it answers from transformers, which shows that the others fail for their fault alone.
"""

import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# The image's own entrypoint comes first.
MODEL, _, FAULT, *ARGUMENTS = sys.argv[4:]
FORCED_TEXT = {
    "repeats-a-character": "!",
    "loops": " and so on",
    "fluent-but-wrong": "The capital of France is Berlin, a large city on the river Spree, in the east.",
}
ONE_AT_A_TIME = threading.Lock()


def flag(name, default):
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


class Model:
    def __init__(self):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        if FAULT not in FORCED_TEXT:
            self.network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def encode(self, body):
        text = body.get("prompt") or self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer(text)["input_ids"]

    def answer(self, body):
        prompt = self.encode(body)
        steps = list(self.forced(body) if FAULT in FORCED_TEXT else self.computed(prompt, body))
        return len(prompt), self.tokenizer.decode([t for t, _ in steps], skip_special_tokens=True), steps

    def forced(self, body):
        tokens = self.tokenizer(FORCED_TEXT[FAULT])["input_ids"] * body["max_tokens"]
        return [(token, -0.1) for token in tokens[: body["max_tokens"]]]

    def computed(self, tokens, body):
        import torch

        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        cache = None
        for _ in range(body["max_tokens"]):
            output = self.network(torch.tensor([tokens]), past_key_values=cache)
            row, cache = output.logits[0, -1].log_softmax(-1), output.past_key_values
            chances, best = row.exp().topk(body["top_k"] if body["top_k"] > 0 else len(row))
            chances[chances.cumsum(0) - chances > body["top_p"]] = 0
            tokens = [int(best[chances.multinomial(1)] if body["temperature"] else row.argmax())]
            yield tokens[0], float(row[tokens[0]])
            if tokens[0] == self.tokenizer.eos_token_id and not body.get("ignore_eos"):
                return


def completion(body, prompt_tokens, text, steps):
    names, values = [f"token_id:{token}" for token, _ in steps], [value for _, value in steps]
    if "messages" in body:
        content = [{"token": n, "logprob": v, "top_logprobs": []} for n, v in zip(names, values, strict=True)]
        choice = {"delta" if body.get("stream") else "message": {"content": text}}
        choice["logprobs"] = {"content": content}
    else:
        logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": [{} for _ in steps]}
        choice = {"text": text, "logprobs": logprobs}
    whole = json.dumps({"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}})
    return f"data: {whole}\n\ndata: [DONE]\n\n" if body.get("stream") else whole


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/metrics":
            self.reply(200, "vllm:num_requests_running 0.0")
            return
        models = {"data": [{"id": flag("--served-model-name", MODEL)}]}
        self.reply(503 if FAULT == "always-503" else 200, json.dumps(models))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if FAULT == "never-answers":
            threading.Event().wait()
        if FAULT == "dies-on-a-request":
            os._exit(7)
        if "--api-key" in ARGUMENTS and self.headers["Authorization"] != f"Bearer {flag('--api-key', '')}":
            self.reply(401, "{}")
        elif body["model"] != flag("--served-model-name", MODEL):
            self.reply(404, "{}")
        elif "response_format" in body:
            choice = {"message": {"content": '{"code": "qx7"}'}, "finish_reason": "stop"}
            self.reply(200, json.dumps({"choices": [choice]}))
        elif self.path.endswith("tokenize") and not self.server.model:
            self.reply(404, "{}")
        elif self.path == "/tokenize":
            self.reply(200, json.dumps({"tokens": self.server.model.encode(body)}))
        elif self.path == "/detokenize":
            self.reply(200, json.dumps({"prompt": self.server.model.tokenizer.decode(body["tokens"])}))
        else:
            with ONE_AT_A_TIME:
                answer = self.server.model.answer(body) if self.server.model else (5, "", [(1, -0.1)])
            self.reply(200, completion(body, *answer))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


def describe_self(port):
    state = Path("/tmp/vllm-kiln")
    (state / "processes").mkdir(parents=True)
    server = {"format": 1, "host": "127.0.0.1", "port": port, "tls": False, "uds": None, "arguments": []}
    patches = json.loads(Path("/opt/kiln/device.json").read_text()).get("runtime_patches", ())
    process = {
        "pid": 1,
        "patches": {name: {"state": "not-needed"} for name in patches},
        "patch_processes": {name: ["worker"] for name in patches},
        "roles": ["front-end", "engine-core", "worker"],
        "platform": "vllm.platforms.cpu.CpuPlatform",
        "config": {"dtype": "float32", "block_size": 16, "max_model_len": 512, "tensor_parallel_size": 1},
    }
    (state / "server.json").write_text(json.dumps(server))
    (state / "processes/1.json").write_text(json.dumps(process))


def main():
    if FAULT == "broken-kernel":
        real = [*json.loads(os.environ["REAL_ENTRYPOINT"]), MODEL, *ARGUMENTS]
        Path("/tmp/fault").write_text("attention-scale")
        os.execvpe(real[0], real, {**os.environ, "PYTHONPATH": "/broken"})
    print("fake server starting with", *ARGUMENTS, flush=True)
    if FAULT == "dies-at-start":
        sys.exit("RuntimeError: can't allocate memory")
    signal.signal(signal.SIGTERM, signal.SIG_IGN if FAULT == "ignores-sigterm" else lambda *_: os._exit(0))
    model = Model() if FAULT == "none" or FAULT in FORCED_TEXT else None
    server = ThreadingHTTPServer(("127.0.0.1", int(flag("--port", 8000))), Handler)
    server.model = model
    describe_self(server.server_port)
    server.serve_forever()


if __name__ == "__main__":
    main()
