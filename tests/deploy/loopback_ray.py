"""The `ray` command, for a cluster of several nodes on 127.0.0.1.

The one setting that keeps Ray on loopback also turns off `ray start --address`. This turns that on in this
process alone, with 127.0.0.1 as the node's address. The daemons still get the setting from the environment.
"""

from ray._private import ray_constants, services

from paceline.services.cluster.ray_head import run_ray_command

if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
    run_ray_command()
