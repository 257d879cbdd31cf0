"""Compiles proto/ into the descriptor set that `gpumemd._protocol` loads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

DESCRIPTORS = "client/python/gpumemd/protocol.binpb"


class CompileProtocol(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        status = protoc.main(
            [
                "protoc",
                f"--proto_path={root / 'proto'}",
                f"--descriptor_set_out={root / DESCRIPTORS}",
                "--include_imports",
                "gpumemd/v1/service.proto",
            ]
        )
        if status != 0:
            raise RuntimeError(f"protoc failed with status {status}")
        build_data["artifacts"].append(f"/{DESCRIPTORS}")
