"""The commands that come before a run, and the one that starts many: fit, selftest and sweep."""

import argparse

from cegrpo.cli.command import Commands, Output, add_command
from cegrpo.cli.stages import add_config, given_config
from cegrpo.fit.slices import Slice


def add(commands: Commands) -> None:
    parser = add_command(commands, "fit", "compile a run for a TPU slice, without one, and see if it fits", _fit)
    add_config(parser)
    parser.add_argument("--topology", required=True, help="such as v6e-64, v5p-64 or v5e-1")
    parser.add_argument("--all", action="store_true", help="compile every bucket, not only each program's largest")
    parser.add_argument("--typical_prompt", type=int, default=1000, help="tokens, for the estimates")
    parser.add_argument("--typical_response", type=int, default=2000, help="tokens, for the estimates")


def _fit(args: argparse.Namespace) -> Output:
    target = Slice.named(args.topology)
    if args.typical_prompt < 2 or args.typical_response < 1:
        raise ValueError("--typical_prompt must be 2 or more, and --typical_response 1 or more")
    devices = target.devices()  # Before the config, whose code may import JAX.
    config = given_config(args, with_data=False)
    from cegrpo.fit import assess, estimates

    typical = estimates.Typical(
        min(args.typical_prompt, config.prompt.max_tokens), min(args.typical_response, config.response.max_tokens)
    )
    result = assess.assess(assess.rig_for(config, devices), target, typical, args.all)
    args.status = int(not result["fits"])
    return result, assess.describe(result)
