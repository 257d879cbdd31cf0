"""PyTorch models whose weights the daemon holds, so that any number of workers share one copy.

    model = gpumemd.torch.from_pretrained("org/name")

Everything here maps memory, and so needs the daemon's Unix socket.
"""

from ._attach import attach
from ._build import Shared, attach_or_build
from ._meta import meta_parameters
from ._pretrained import from_pretrained
from ._publish import publish
from ._push import push
from ._weights import Weights, state_dict, weights_of

__all__ = [
    "Shared",
    "Weights",
    "attach",
    "attach_or_build",
    "from_pretrained",
    "meta_parameters",
    "publish",
    "push",
    "state_dict",
    "weights_of",
]
