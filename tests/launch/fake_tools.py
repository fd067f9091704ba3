"""Stands in for gcloud and xpk. It takes only flags that they take, and runs remote commands in scratch homes.

$CLOUD holds `states` (a line for each listing to come; the last one stays), `request.json`, and the workers' homes.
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
STATES, REQUEST = CLOUD / "states", CLOUD / "request.json"
HOMES = [CLOUD / "workers" / str(number) for number in range(2)]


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
        required = ("node-id", "accelerator-type", "runtime-version")
        args = parse(argv, positional=1, required=required, optional=["service-account"], switches=["spot", "reserved"])
        if REQUEST.exists():
            sys.exit("ERROR: ALREADY_EXISTS")
        REQUEST.write_text(json.dumps(vars(args)))
        STATES.write_text(os.environ.get("QUEUE", "ACTIVE"))
        for home in HOMES:
            home.mkdir(parents=True)
    elif verb == "delete":
        if not parse(argv, positional=1, switches=["force"]).force and STATES.read_text() == "ACTIVE":
            sys.exit("ERROR: FAILED_PRECONDITION")
        REQUEST.unlink()
        shutil.rmtree(CLOUD / "workers")
    else:
        assert (verb, parse(argv, required=["format"]).format) == ("list", "json")
        print(json.dumps([resource("other", "v4-8", "ACTIVE"), *([ours()] if REQUEST.exists() else [])]))


def ours():
    request, (state, *later) = json.loads(REQUEST.read_text()), STATES.read_text().splitlines()
    if later:
        STATES.write_text("\n".join(later))
    return resource(request["names"][0], request["accelerator_type"], state)


def resource(name, accelerator, state):
    failure = {"failedData": {"error": {"message": "no capacity"}}} if state == "FAILED" else {}
    return {
        "name": f"projects/p/locations/z/queuedResources/{name}",
        "state": {"state": state, "stateInitiator": "SERVICE", **failure},
        "tpu": {"nodeSpec": [{"node": {"acceleratorType": accelerator}}]},
    }


def tpu_vm(verb, argv):
    if not REQUEST.exists() or STATES.read_text().startswith("SUSPEND"):
        sys.exit("ERROR: NOT_FOUND")
    node = json.loads(REQUEST.read_text())["node_id"]
    if verb == "scp":
        args = parse(argv, positional="+", optional=["worker"], repeated=["scp-flag"])
        assert args.names[-1].startswith(f"{node}:")
        for home in homes(args.worker):
            for source in args.names[:-1]:
                shutil.copy(source, f"{home}/{args.names[-1].partition(':')[2]}")
        return
    args = parse(argv, positional=1, required=["command"], optional=["worker"], repeated=["ssh-flag"])
    assert (verb, args.names) == ("ssh", [node])
    for _ in range(int(os.environ.get("SSH_TRIES", "1"))):  # gcloud runs a command again if the connection drops.
        statuses = [shell(args.command, home, home, {"HOSTNAME": f"w-{home.name}"}) for home in homes(args.worker)]
    sys.exit(max(statuses))


def homes(worker):
    return HOMES if worker == "all" else [HOMES[int(worker or 0)]]


def shell(command, home, folder, env):
    """As on another machine, with none of the caller's environment. The session's end hangs up on what it left."""
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "CLOUD": str(CLOUD), **env}
    hang_up = 'bash -c "$0"; status=$?; trap "" HUP; kill -HUP 0; exit $status'
    return subprocess.run(["bash", "-c", hang_up, command], cwd=folder, env=env, start_new_session=True).returncode


def workload_create(argv):
    required = ("workload", "cluster", "tpu-type", "command", "script-dir", "base-docker-image", "env-file")
    optional = ("max-restarts", "restart-on-exit-codes", "termination-grace-period-seconds", "priority")
    args = parse(argv, required=required, optional=optional)
    REQUEST.write_text(json.dumps(vars(args)))
    app = shutil.copytree(args.script_dir, HOMES[0] / "app")
    env = dict(line.split("=", 1) for line in Path(args.env_file).read_text().splitlines())
    assert args.command.isprintable(), "XPK pastes the command into one line of a YAML block"
    # Kubernetes turns $$ into $, and $(NAME) into the container's variable.
    command = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", args.command)
    sys.exit(shell(f'({command}) & echo $! >"$HOME/signalled"; wait $!', HOMES[0], app, env))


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
