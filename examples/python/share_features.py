"""One process publishes an array and exits; another finds it in the daemon.

Start gpumemd, then:

    python share_features.py publish
    python share_features.py read
"""

from __future__ import annotations

import argparse

import numpy as np

import gpumemd

NAME = "example/features"


def publish(client: gpumemd.Client) -> None:
    features = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    info = client.publish(NAME, {"x": features}, metadata={"source": "arange"})
    print(f"published {info.name}, which holds {info.resident_bytes}")


def read(client: gpumemd.Client) -> None:
    with client.open(NAME) as bundle:
        # With PyTorch, torch.from_dlpack(bundle["x"].map()) would make no copy.
        features = bundle["x"].numpy()
        print(f"read {bundle['x']}, whose largest element is {features.max():.0f}")
    client.unpublish(NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description="Shares an array through gpumemd.")
    parser.add_argument("action", choices=["publish", "read"])
    action = publish if parser.parse_args().action == "publish" else read
    with gpumemd.connect() as client:
        action(client)


if __name__ == "__main__":
    main()
