"""Serves more language models than fit on the GPU. Needs torch and transformers.

    python gateway.py distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M ./my-model
    curl localhost:8000 -d '{"model": "distilbert/distilgpt2", "prompt": "Hello"}'

The daemon decides which are resident, also among several gateways. `gpumemctl top` shows them.
"""

from __future__ import annotations

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoTokenizer

import gpumemd.torch


class Model:
    def __init__(self, name: str) -> None:
        self._tokenizer = gpumemd.torch.from_pretrained(name, AutoTokenizer)
        self._model = gpumemd.torch.from_pretrained(name)
        self._weights = gpumemd.torch.weights_of(self._model)
        self._weights.sleep()  # So the next model can take its room.

    def complete(self, prompt: str) -> str:
        tokens = self._tokenizer(prompt, return_tensors="pt")
        with self._weights.use():
            output = self._model.generate(**tokens.to(self._model.device), max_new_tokens=16)
        return str(self._tokenizer.decode(output[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Completes prompts over HTTP.")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a bundle, a folder or org/name")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    models = {name: Model(name) for name in options.models}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                model, prompt = models[request["model"]], str(request["prompt"])
            except (KeyError, TypeError, ValueError):
                self.reply(HTTPStatus.BAD_REQUEST, error=f"send a prompt, and one of {[*models]}")
                return
            try:
                self.reply(HTTPStatus.OK, text=model.complete(prompt))
            except gpumemd.Error as error:
                self.reply(HTTPStatus.SERVICE_UNAVAILABLE, error=str(error))

        def reply(self, status: HTTPStatus, **fields: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(fields).encode())

    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        print(f"serving on port {server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
