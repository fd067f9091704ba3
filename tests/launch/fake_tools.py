"""Stands in for gcloud and xpk. It takes only flags that they take, and runs remote commands in scratch homes.

$CLOUD holds `states` (a line for each listing to come; the last one stays), `request.json`, and the workers' homes.
Each slice has two workers, numbered on from the slice before. A file `lost` names a node that has been preempted.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATES, REQUEST, LOST = CLOUD / "states", CLOUD / "request.json", CLOUD / "lost"


def parse(argv, *, positional=None, required=(), optional=(), switches=(), repeated=()):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if positional:
        parser.add_argument("names", nargs=positional)
    for flag in (*required, *optional, "zone", "project"):
        parser.add_argument(f"--{flag}", required=flag in required)
    for flag in (*switches, "quiet"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in repeated:
        parser.add_argument(f"--{flag}", action="append")
    return parser.parse_args(argv)


def queued_resources(verb, argv):
    if verb == "create":
        required = ("accelerator-type", "runtime-version")
        optional = ("node-id", "node-count", "node-prefix", "service-account")
        args = parse(argv, positional=1, required=required, optional=optional, switches=["spot", "reserved"])
        assert bool(args.node_id) != bool(args.node_count or args.node_prefix)
        assert args.node_id or int(args.node_count) > 1
        if REQUEST.exists():
            sys.exit("ERROR: ALREADY_EXISTS")
        REQUEST.write_text(json.dumps(vars(args)))
        STATES.write_text(os.environ.get("QUEUE", "ACTIVE"))
        for node in nodes():
            for home in homes(node, "all"):
                home.mkdir(parents=True)
    elif verb == "delete":
        if not parse(argv, positional=1, switches=["force"]).force and STATES.read_text() == "ACTIVE":
            sys.exit("ERROR: FAILED_PRECONDITION")
        REQUEST.unlink()
        LOST.unlink(missing_ok=True)
        shutil.rmtree(CLOUD / "workers")
    else:
        assert (verb, parse(argv, required=["format"]).format) == ("list", "json")
        print(json.dumps([resource("other", "v4-8", "ACTIVE"), *([ours()] if REQUEST.exists() else [])]))


def ours():
    request, (state, *later) = json.loads(REQUEST.read_text()), STATES.read_text().splitlines()
    if later:
        STATES.write_text("\n".join(later))
    return resource(request["names"][0], request["accelerator_type"], state, len(nodes()))


def resource(name, accelerator, state, count=1):
    several = {"multisliceParams": {"nodeCount": count}} if count > 1 else {}
    failure = {"failedData": {"error": {"message": "no capacity"}}} if state == "FAILED" else {}
    return {
        "name": f"projects/p/locations/z/queuedResources/{name}",
        "state": {"state": state, "stateInitiator": "SERVICE", **failure},
        "tpu": {"nodeSpec": [{"node": {"acceleratorType": accelerator}, **several}]},
    }


def nodes():
    request = json.loads(REQUEST.read_text())
    if request["node_id"]:
        return [request["node_id"]]
    return [f"{request['node_prefix']}-{index}" for index in range(int(request["node_count"]))]


def node_state(node):
    return "PREEMPTED" if LOST.exists() and LOST.read_text().strip() == node else "READY"


def tpu_vm(verb, argv):
    if verb == "list":
        assert parse(argv, required=["format"]).format == "json"
        states = {"other-0": "PREEMPTED", **{node: node_state(node) for node in nodes()}}
        print(json.dumps([{"name": f"projects/p/locations/z/nodes/{node}", "state": states[node]} for node in states]))
        return
    if not REQUEST.exists() or STATES.read_text().startswith("SUSPEND"):
        sys.exit("ERROR: NOT_FOUND")
    if verb == "scp":
        args = parse(argv, positional="+", optional=["worker"], repeated=["scp-flag"])
        node, _, folder = args.names[-1].partition(":")
        for home in homes(node, args.worker):
            for source in args.names[:-1]:
                shutil.copy(source, f"{home}/{folder}")
        return
    assert verb == "ssh"
    args = parse(argv, positional=1, required=["command"], optional=["worker"], repeated=["ssh-flag"])
    reached = homes(args.names[0], args.worker)
    for _ in range(int(os.environ.get("SSH_TRIES", "1"))):  # gcloud runs a command again if the connection drops.
        statuses = [shell(args.command, home, home, {"HOSTNAME": f"w-{int(home.name) % 2}"}) for home in reached]
    sys.exit(max(statuses))


def homes(node, worker):
    if node not in nodes() or node_state(node) != "READY":
        sys.exit("ERROR: NOT_FOUND")
    both = [CLOUD / "workers" / str(2 * nodes().index(node) + number) for number in range(2)]
    return both if worker == "all" else [both[int(worker or 0)]]


def shell(command, home, folder, env):
    """As on another machine, with none of the caller's environment. The session's end hangs up on what it left."""
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "CLOUD": str(CLOUD), **env}
    hang_up = 'bash -c "$0"; status=$?; trap "" HUP; kill -HUP 0; exit $status'
    return subprocess.run(["bash", "-c", hang_up, command], cwd=folder, env=env, start_new_session=True).returncode


def workload_create(argv):
    required = ("workload", "cluster", "tpu-type", "command", "script-dir", "base-docker-image", "env-file")
    optional = ("max-restarts", "restart-on-exit-codes", "termination-grace-period-seconds", "priority", "num-slices")
    args = parse(argv, required=required, optional=optional)
    REQUEST.write_text(json.dumps(vars(args)))
    home = CLOUD / "workers" / "0"
    app = shutil.copytree(args.script_dir, home / "app")
    env = dict(line.split("=", 1) for line in Path(args.env_file).read_text().splitlines())
    assert args.command.isprintable(), "XPK pastes the command into one line of a YAML block"
    # Kubernetes turns $$ into $, and $(NAME) into the container's variable.
    command = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", args.command)
    sys.exit(shell(f'({command}) & echo $! >"$HOME/signalled"; wait $!', home, app, env))


with (CLOUD / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
match sys.argv[1:]:
    case ["gcloud", "compute", "tpus", "queued-resources", verb, *rest]:
        queued_resources(verb, rest)
    case ["gcloud", "compute", "tpus", "tpu-vm", verb, *rest]:
        tpu_vm(verb, rest)
    case ["xpk", "workload", "create", *rest]:
        workload_create(rest)
    case _:
        sys.exit("ERROR: invalid choice")
