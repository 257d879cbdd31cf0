"""An engine's HTTP server in processes of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from tiny_models import NEW_TOKENS, ON_GPU, PROMPT

VLLM_SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kernel_config": {"enable_flashinfer_autotune": False, "enable_jit_warmup": False},
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 128,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
    "gpu_memory_utilization": 0.05,
} | (
    {"attention_backend": "TRITON_ATTN"}
    if ON_GPU
    else {"compilation_config": {"custom_ops": ["none"]}}
)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def flags(settings):
    for key, value in settings.items():
        if value is not False:
            yield f"--{key.replace('_', '-')}"
        if not isinstance(value, bool):
            yield json.dumps(value) if isinstance(value, dict) else str(value)


class Server:
    def __init__(self, command, settings, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        descriptor, self._log = tempfile.mkstemp(".log")
        settings = {"load_format": "gpumemd", "host": "127.0.0.1", "port": self.port} | settings
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command, *flags(settings)],
            stdout=descriptor,
            stderr=descriptor,
            env=os.environ | environment,
            start_new_session=True,
        )
        os.close(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log())
        Path(self._log).unlink()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def log(self):
        return Path(self._log).read_text(errors="replace")

    def call(self, path, body=None):
        """The status, and the answer."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as reply:
                return reply.status, json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError as error:
            return None, str(error)

    def await_health(self):
        wait_until(lambda: self.process.poll() is not None or self.call("/health")[0] == 200)
        assert self.process.poll() is None, self.log()[-5000:]
        return self


class Vllm(Server):
    def __init__(self, model, environment=None, **settings):
        own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
        command = ["vllm.entrypoints.cli.main", "serve", model]
        super().__init__(command, VLLM_SETTINGS | settings, own | (environment or {}))

    def is_ready(self):
        return self.call("/health_generate")[0] == 200

    def complete(self):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        return self.call("/v1/completions", {"prompt": PROMPT, "return_token_ids": True} | options)

    def tokens(self):
        status, answer = self.complete()
        assert status == 200, answer
        return answer["choices"][0]["token_ids"]


class Sglang(Server):
    def __init__(self, model, **settings):
        own = {
            "model_path": model,
            "admin_api_key": "admin",
            "attention_backend": "torch_native",
            "context_length": 128,
            "device": "cpu",
            "disable_overlap_schedule": True,
            "dtype": "float32",
            "grammar_backend": "none",
            "max_running_requests": 4,
            "max_total_tokens": 512,
            "sampling_backend": "pytorch",
            "skip_tokenizer_init": True,
        }
        super().__init__(["sglang.launch_server"], own | settings, {})

    def tokens(self):
        options = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        status, answer = self.call("/generate", {"input_ids": PROMPT, "sampling_params": options})
        assert status == 200, answer
        return answer["output_ids"][-NEW_TOKENS:]
