"""PyTorch models whose weights the daemon holds, so that any number of workers share one copy.

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    gpumemd.torch.attach(model, client.open("llama"))

Everything here maps memory, and so needs the daemon's Unix socket.
"""

from ._attach import attach
from ._build import Shared, attach_or_build
from ._meta import meta_parameters
from ._publish import publish
from ._weights import Weights, state_dict

__all__ = [
    "Shared",
    "Weights",
    "attach",
    "attach_or_build",
    "meta_parameters",
    "publish",
    "state_dict",
]
