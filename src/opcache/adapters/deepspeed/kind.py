"""An op as a kind of request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opcache.adapters.deepspeed.request import OP, request_for
from opcache.adapters.protocol import Bundling, Fill, Kind
from opcache.environment.torch import torch_if_any
from opcache.model.difference import Wording
from opcache.model.goal import OPS, Entry
from opcache.model.node import Node
from opcache.model.request import Request
from opcache.model.target import join_gpus

if TYPE_CHECKING:
    from opcache.adapters.protocol import Producer


class Op(Kind):
    name, noun = OP, "op"
    least_mode, is_made_by_library, is_code = "missing", False, True
    bundling, kept_in, needs_folder = Bundling.NEVER, None, False
    shown_fields, wording, table = ("torch", "deepspeed", "accelerator"), Wording(releases=["deepspeed"]), None

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request_for(spec, node_folder)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        return OPS, request.name

    def fill(self, request: Request, node: Node) -> Fill:
        if request.uses_gpu:
            return Fill([request.name], join_gpus(node.gpus() or ()))
        return Fill([request.name], "none" if torch_if_any(None).has_gpu else None)

    def target_of(self, request: Request) -> None:
        return None

    def is_native(self, request: Request) -> bool:
        return True

    def producer(self) -> Producer:
        from opcache.adapters.deepspeed import build

        return build
