"""The server with its model on Ray Serve replicas. This process keeps the port, the keys and the jobs."""

import os

from ...core.ray_connection import ray_cluster
from ...core.settings import Settings
from ...server import lifecycle


def run(settings: Settings) -> None:
    os.environ.pop("LASTTOKEN_ADMIN_KEY", None)  # Ray's processes would inherit it
    with ray_cluster(settings.ray_address) as address:
        import ray

        from .front import Front

        settings = settings.model_copy(update={"ray_address": address})
        lifecycle.run(Front(settings), ray.util.get_node_ip_address())
