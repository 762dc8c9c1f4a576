"""Runs commands beside a Ray cluster of two nodes: python ray_cluster.py COMMANDS_AS_JSON

Ray calls out to the cloud by default, so this refuses to start outside a network namespace that
has only loopback. It prints each command's exit status.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SET_FLAGS, UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
with TemporaryDirectory() as home:
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.urandom(16).hex(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
        os.environ["RAY_ADDRESS"] = cluster.address
        commands = json.loads(sys.argv[1])
        statuses = [subprocess.run(c, stdout=sys.stderr).returncode for c in commands]
    finally:
        cluster.shutdown()
print(json.dumps(statuses))
