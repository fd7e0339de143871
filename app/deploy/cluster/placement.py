"""How replicas share a cluster's nodes."""

from dataclasses import dataclass

from ...core.errors import LoadFailed
from ...core.settings import Settings

Resources = dict[str, float]


@dataclass(frozen=True)
class Placement:
    replicas: int
    gpus: int
    """For each replica."""
    per_node: int
    """The most replicas that one node may hold."""

    def threads(self, cores: int, node_gpus: int) -> int:
        """A replica's share of its node's cores."""
        sharing = min(self.per_node, node_gpus // self.gpus) if self.gpus else self.per_node
        return max(1, cores // sharing)


def place(settings: Settings, nodes: list[Resources]) -> Placement:
    replicas = settings.replicas or 1
    node_gpus = [int(node.get("GPU", 0)) for node in nodes if node.get("CPU")]
    if not node_gpus:
        raise LoadFailed("No node of the Ray cluster offers a CPU")

    def room(gpus: int) -> int:
        return sum(count // gpus for count in node_gpus)

    gpus = 0 if settings.device == "cpu" else settings.gpus_per_replica
    if gpus is None:
        most = max(node_gpus)
        gpus = next((count for count in range(most, 0, -1) if room(count) >= replicas), min(most, 1))
    if not gpus:
        return Placement(replicas, 0, -(-replicas // len(node_gpus)))
    if room(gpus) < replicas:
        raise LoadFailed(
            f"The Ray cluster has room for {room(gpus)} replicas with gpus_per_replica {gpus}, not for {replicas}: "
            f"its nodes have {', '.join(map(str, node_gpus))} GPUs"
        )
    return Placement(replicas, gpus, min(replicas, max(node_gpus) // gpus))
