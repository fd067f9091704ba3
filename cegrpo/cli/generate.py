"""`cegrpo generate`."""

import argparse
from pathlib import Path

from cegrpo.cli.command import Commands, Output, add_command


def add(commands: Commands) -> None:
    parser = add_command(commands, "generate", "give one greedy response", _generate)
    parser.add_argument("--model", required=True, help="a folder, a hub id, or playground")
    parser.add_argument("--image", type=Path)
    parser.add_argument("--question", required=True)
    parser.add_argument("--plain", action="store_true", help="leave out the Code-CoT instruction")
    parser.add_argument("--max_new_tokens", type=int, default=2048)


def _generate(args: argparse.Namespace) -> Output:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max_new_tokens must be above 0, not {args.max_new_tokens}")
    from cegrpo.generation import generate

    result = generate(args.model, args.question, args.image, args.plain, args.max_new_tokens)
    return result, result["text"]
