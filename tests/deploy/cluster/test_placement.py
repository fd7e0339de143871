import pytest

from lasttoken.core.errors import LoadFailed
from lasttoken.core.settings import Settings
from lasttoken.deploy.cluster.placement import Placement, place

HEAD, CPU_NODE, GPU_NODE = {}, {"CPU": 16}, {"CPU": 64, "GPU": 8}


@pytest.mark.parametrize(
    ("settings", "nodes", "expected", "threads"),
    [
        ({"replicas": 3}, [HEAD, CPU_NODE, CPU_NODE], Placement(3, 0, 2), 32),
        ({"replicas": 2}, [CPU_NODE, GPU_NODE, GPU_NODE], Placement(2, 8, 1), 64),
        ({"replicas": 3}, [GPU_NODE], Placement(3, 2, 3), 21),
        ({"replicas": 2, "gpus_per_replica": 1}, [GPU_NODE], Placement(2, 1, 2), 32),
        ({"replicas": 2, "device": "cpu"}, [GPU_NODE], Placement(2, 0, 2), 32),
    ],
)
def test_replicas_share_the_devices(settings, nodes, expected, threads):
    placement = place(Settings(**settings), nodes)
    assert placement == expected
    assert placement.threads(cores=64, node_gpus=8) == threads


def test_replicas_that_do_not_fit_are_refused():
    with pytest.raises(LoadFailed, match="room for 2 replicas with gpus_per_replica 4, not for 3"):
        place(Settings(replicas=3, gpus_per_replica=4), [GPU_NODE])
