"""One host of a small pod, under the real command line's handling of errors: `meet.py SCENE FOLDER`."""

import signal
import sys
import time

from cegrpo import load_config
from cegrpo.cli import generate
from cegrpo.cli.main import main
from cegrpo.cli.stages import on_all_hosts
from cegrpo.runtime import multihost

scene, folder = sys.argv[1:]


def play(args):
    config = load_config("smoke")
    config.hosts.timeout_seconds = 3 if "hang" in scene else 300
    with on_all_hosts(config):
        second = not multihost.is_main()
        multihost.allgather(None, "the start", patient=True)
        assert multihost.allgather(multihost.local_indices([1] * 7), "sharing") == [[0, 2, 4, 6], [1, 3, 5]]
        if scene == "hang alone":
            time.sleep(60 * second)
        elif scene == "hang together":
            with multihost.barrier("the update"):
                time.sleep(60)
        elif scene == "fail":
            if second:
                raise ValueError("its disk is gone")
            time.sleep(12)  # By when the second has left.
        elif scene == "stop" and second:
            signal.raise_signal(signal.SIGTERM)
            multihost.stop_if_asked()
        elif scene == "differ":
            multihost.assert_equal(second, "their configs")
        elif scene == "own folders":
            from cegrpo.runtime.workdir import Workdir
            from cegrpo.stages import opening

            opening.PROBE_SECONDS = 0
            opening.require_shared(Workdir(f"{folder}/{second}", multihost.is_main()))
        multihost.allgather(None, "the next step")
    return None, ""


generate._generate = play
sys.exit(main(["generate", "--model=none", "--question=none"]))
