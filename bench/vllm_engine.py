"""One offline vLLM engine, for vllm_starts.py: vllm_engine.py MODEL SETTINGS.

It prints how its start went. Then it decodes once for each line of its input, and prints the rate.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

from vllm_model import NEW_TOKENS, ON_GPU, PROMPT, SETTINGS

DECODED_TOKENS = 256


def time_loading(seconds: list[float]) -> None:
    """Adds the time that vLLM's workers spend in their loader, whichever it is."""
    import torch
    from vllm.model_executor import model_loader

    def timed(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            torch.cuda.synchronize() if ON_GPU else None
            seconds.append(time.perf_counter() - start)
            return result

        return call

    def find_class(config: Any, find: Any = model_loader.get_model_loader_cls) -> Any:
        def make(config: Any) -> Any:
            loader = timed(find(config))(config)
            loader.load_model = timed(loader.load_model)
            loader.get_external_weight_memory = timed(loader.get_external_weight_memory)
            return loader

        return make

    model_loader.get_model_loader_cls = find_class


def main() -> None:
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # For vLLM's log.
    import vllm

    loading: list[float] = []
    time_loading(loading)
    llm = vllm.LLM(sys.argv[1], **SETTINGS | json.loads(sys.argv[2]))

    def generate(count: int) -> list[int]:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
        return list(output.outputs[0].token_ids)

    generate(1)
    start = {
        "first_token_at": time.monotonic(),
        "weights_seconds": sum(loading),
        "kv_blocks": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks,
        "tokens": generate(NEW_TOKENS),
    }
    print(json.dumps(start), file=results)
    for _ in sys.stdin:
        begin = time.perf_counter()
        generate(DECODED_TOKENS)
        print(DECODED_TOKENS / (time.perf_counter() - begin), file=results)
    os._exit(0)


if __name__ == "__main__":
    main()
