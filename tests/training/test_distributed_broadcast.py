"""The process group that broadcasts Python objects."""

from datetime import timedelta

import torch

from dgdeploy.training import distributed


def test_broadcast_object_uses_gloo_group_with_long_timeout(monkeypatch):
    broadcast_groups = []
    replacements = {
        "init_process_group": lambda backend: None,
        "destroy_process_group": lambda: None,
        "get_rank": lambda: 1,
        "get_world_size": lambda: 2,
        "new_group": lambda **options: options,
        "broadcast_object_list": lambda _, group=None: broadcast_groups.append(group),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(distributed.distributed, name, replacement)
    monkeypatch.setenv("WORLD_SIZE", "2")

    with distributed.init_distributed(torch.device("cuda")) as context:
        context.broadcast_object(None)

    assert broadcast_groups[0]["backend"] == "gloo"
    assert broadcast_groups[0]["timeout"] >= timedelta(days=1)
