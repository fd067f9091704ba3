"""The `cegrpo` command. JAX is imported only once the flags have been found good."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence

from cegrpo.allocator import keep_freed_memory
from cegrpo.cli import benchmarks, check, generate, prepare, stages, synthesize
from cegrpo.reward.sandbox import SandboxError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if flags and "config_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    args.config_flags = flags
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that PyTorch is missing.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cegrpo").setLevel(logging.INFO)
    try:
        data, text = args.handler(args)
    except (ValueError, OSError, FloatingPointError, SandboxError) as error:
        if args.traceback:
            raise
        print(f"cegrpo: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            error.add_note("Out of device memory: lower sampler.slots or train.tokens_per_device, or use more chips.")
        raise
    except KeyboardInterrupt:
        print("cegrpo: interrupted", file=sys.stderr)
        return 130
    print(json.dumps(data) if args.json else text)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cegrpo", description="CE-GRPO for vision-language models.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (stages, benchmarks, generate):
        module.add(commands)
    data = commands.add_parser("data", help="work with data").add_subparsers(required=True)
    for module in (check, prepare, synthesize):
        module.add(data)
    return parser
