"""`cegrpo eval` on benchmarks."""

import argparse
import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cegrpo.cli import measurements
from cegrpo.cli.command import Output
from cegrpo.runtime.errors import UserError

if TYPE_CHECKING:
    from cegrpo.evaluation.responses import Respond, Suite
    from cegrpo.rollout.rollout import Environment
    from cegrpo.runtime.workdir import Workdir
    from cegrpo.stages.opening import Weights
    from cegrpo.stages.setup import Setup
    from cegrpo.synthesis.llm_client import Endpoint

CONDITIONS = ("image", "code", "image+code", "own_code", "description", "image+description")
_DEFAULTS = {"input": "image", "samples": 1, "temperature": 0.0, "judge": []} | dict.fromkeys(
    ("top_k", "top_p", "plain", "given", "limit", "label")
)


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on benchmarks, in place of data.test").add_argument
    add("--benchmark", action="append", metavar="SOURCE", help="PATH or NAME:PATH; give it once for each")
    add("--plain", nargs="?", const="", metavar="INSTRUCTION", help="ask without Code-CoT, and read free-form answers")
    add("--samples", type=int, help="responses to each problem; by default 1")
    add("--temperature", type=float, help="by default 0, which is greedy")
    add("--top_k", type=int, help="sample among only so many likeliest tokens; by default all")
    add("--top_p", type=float, help="and then among the fewest that hold this share; by default all")
    add("--judge", action="append", metavar=measurements.ENDPOINT, help="give it twice to grade by two judges")
    add("--input", choices=CONDITIONS, help="what the model is shown of a diagram; by default the image")
    add("--given", metavar="FILE_OR_ENDPOINT", help="where the code or descriptions for --input come from")
    add("--limit", type=int, help="only the first so many rows of each benchmark")
    add("--label", help="the folder under WORKDIR/benchmarks; by default made from the stage and these flags")
    parser.set_defaults(**_DEFAULTS)


def check_flags(args: argparse.Namespace) -> None:
    """Refuses flags that cannot work, without waiting for JAX."""
    used = [name for name, default in _DEFAULTS.items() if getattr(args, name) != default]
    if not args.benchmark:
        if used:
            raise UserError(f"--{used[0]} needs --benchmark=SOURCE")
        return
    from cegrpo.evaluation.store import check_label

    for name in ("samples", "top_k", "limit"):
        if name in used and getattr(args, name) < 1:
            raise UserError(f"--{name} must be above 0, not {getattr(args, name)}")
    if not 0 <= args.temperature < math.inf:
        raise UserError(f"--temperature must be 0 or more, not {args.temperature}")
    if args.samples > 1 and not args.temperature:
        raise UserError("greedy samples would all be the same: with --samples, set --temperature, such as 0.6")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise UserError(f"--top_p must be above 0 and at most 1, not {args.top_p}")
    if (args.top_k or args.top_p) and not args.temperature:
        raise UserError("--top_k and --top_p do nothing to a greedy response: set --temperature, such as 0.6")
    if args.given is not None and args.input in ("image", "own_code"):
        raise UserError("--given needs an --input of code, image+code, description or image+description")
    on_playground = all(map(measurements.playground_split, args.benchmark)) and args.input.endswith("code")
    if not args.given and args.input not in ("image", "own_code") and not on_playground:
        raise UserError(f"--input={args.input} needs --given: a file, or an endpoint as {measurements.ENDPOINT}")
    if args.label is not None:
        check_label(args.label)
    measurements.panel(args.judge)
    _first_stage(args)


def evaluate(args: argparse.Namespace, setup: "Setup", workdir: "Workdir", env: "Environment") -> Output:
    """Every host makes the responses, and then the first grades them. `args` have passed `check_flags`."""
    from cegrpo.evaluation import input_ablation, responses
    from cegrpo.evaluation.store import Store
    from cegrpo.runtime import multihost
    from cegrpo.stages import opening

    def on_main(function: Any) -> Any:
        return multihost.broadcast(function, "waiting for the first host", patient=True)

    suites, config, endpoint = _suites(args), setup.config, _first_stage(args)
    weights = opening.load_weights(setup, workdir, args.stage)
    opening.create(setup, workdir)
    env = opening.with_drafts(env, workdir)
    store = Store.labelled(workdir, args.label or _label(args, weights.stage))
    scoring = {"tolerance": config.reward.answer_tolerance, "sandbox": dict(config.sandbox)}
    settings = _settings(args, setup, weights) | {"first_stage": endpoint and endpoint.model}
    chunk_size = 16 * setup.sampler_config.slots * len(setup.decoding_mesh.devices)  # It keeps all slots full.
    evaluation = responses.begin(store, suites, settings, scoring, chunk_size, on_main)

    def describe(endpoint: "Endpoint") -> input_ablation.Texts:
        with measurements.asking(store, [endpoint]) as (ask,):
            return input_ablation.from_endpoint(store, suites, input_ablation.kind_of(args.input) or "", ask)

    texts = on_main(lambda: describe(endpoint)) if endpoint else {suite.name: suite.given for suite in suites}
    if args.input == "own_code":
        for suite in suites:
            evaluation.respond(suite.name, suite.problems, _model(setup, env, weights), "drafts")
        texts = on_main(lambda: {suite.name: input_ablation.own_code(store, suite.name) for suite in suites})
    if args.plain is not None:
        env = dataclasses.replace(env, encoder=env.encoder.with_instruction(args.plain))
    for suite in suites:
        prompts = input_ablation.prompts(suite.problems, args.input, texts[suite.name])
        model = _model(setup, env, weights, args.samples, args.temperature, args.top_k, args.top_p)
        evaluation.respond(suite.name, prompts, model)
    if not workdir.writes:
        return {"folder": store.path}, f"The first host writes the report in {store.path}"
    return measurements.graded(store, measurements.panel(args.judge))


def _suites(args: argparse.Namespace) -> list["Suite"]:
    from cegrpo.evaluation.input_ablation import kind_of, read_texts
    from cegrpo.playground import facts

    suites: dict[str, Suite] = {}
    for source in args.benchmark:
        name = _name(source)
        if name in suites:
            raise UserError(f"two benchmarks would be called {name}: evaluate {source} apart, with its own --label")
        suites[name] = measurements.read_suite(name, source, args.limit)
    texts: dict[str, dict[str, str]] = {}
    if args.given and not _first_stage(args):
        texts = read_texts(Path(args.given).expanduser(), {name: _ids(suite) for name, suite in suites.items()})
    elif not args.given and args.input != "own_code" and kind_of(args.input):
        for name, suite in suites.items():
            texts[name] = {id: facts.code(measurements.playground_split(suite.source), id) for id in _ids(suite)}
    return [dataclasses.replace(suite, given=texts.get(name, {})) for name, suite in suites.items()]


def _ids(suite: "Suite") -> Sequence[str]:
    return [problem.id for problem in suite.problems]


def _name(source: str) -> str:
    """A benchmark's own name. Any other source gets one from its file, which is never one of those."""
    from cegrpo.data import mixtures, naming, prepared_store
    from cegrpo.data.benchmarks import BENCHMARKS, name_of
    from cegrpo.data.datasets import DATASETS

    parsed = naming.parse(source, DATASETS)
    parts = [parsed.name, Path(parsed.place).stem.lower(), parsed.split]
    if prepared := mixtures.place_of(source):
        parts = [Path(prepared_store.locate(prepared)).parent.name]
    name = re.sub(r"[^\w-]+", "-", "-".join(filter(None, parts)))[-60:].strip("-") or "problems"
    return name_of(source) or (f"{name}-file" if name in BENCHMARKS else name)


def _first_stage(args: argparse.Namespace) -> "Endpoint | None":
    return measurements.endpoint(args.given) if "://" in (args.given or "") and "," in args.given else None


def _label(args: argparse.Namespace, stage: str) -> str:
    parts = [
        stage,
        args.plain is not None and "plain",
        args.input != "image" and args.input,
        args.temperature and f"t{args.temperature:g}x{args.samples}",
        args.top_k and f"k{args.top_k}",
        args.top_p and f"p{args.top_p:g}",
        args.limit and f"first{args.limit}",
    ]
    return "-".join(part for part in parts if part)


def _settings(args: argparse.Namespace, setup: "Setup", weights: "Weights") -> dict[str, Any]:
    from cegrpo.evaluation.weights import fingerprint

    config = setup.config
    return {
        "model": config.model.source,
        "stage": weights.stage,
        "step": weights.step,
        "weights": fingerprint(weights.policy),
        "dtype": setup.dtype.name,
        "plain": args.plain is not None,
        "instruction": setup.instruction if args.plain is None else args.plain,
        "input": args.input,
        "samples": args.samples,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "seed": config.seed if args.temperature else None,
        "limit": args.limit,
        "model.max_image_tokens": config.model.max_image_tokens,
        "prompt.max_tokens": config.prompt.max_tokens,
        "response.max_tokens": config.response.max_tokens,
    }


def _model(
    setup: "Setup",
    env: "Environment",
    weights: "Weights",
    samples: int = 1,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> "Respond":
    from cegrpo.evaluation.store import Response
    from cegrpo.rollout.rollout import sample_all
    from cegrpo.sampling.logits import SamplingParams
    from cegrpo.types import Group, Prompt

    params = SamplingParams(setup.config.response.max_tokens, temperature, top_k or 0, top_p or 1.0)

    def saved(group: Group) -> list[Response]:
        return [
            Response(text, len(c.ids), c.truncated) for text, c in zip(group.responses, group.completions, strict=True)
        ]

    def respond(problems: Sequence[Any], seed: tuple[int, ...]) -> list[Any]:
        prompts, seed = [*map(Prompt, problems)], (setup.config.seed, *seed)
        results = sample_all(env, weights.policy, prompts, samples, params, seed, score=False)
        return [saved(result) if isinstance(result, Group) else result for result in results]

    return respond
