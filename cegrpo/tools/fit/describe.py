"""The result of `assess`, for people."""

from collections.abc import Iterator
from typing import Any

from cegrpo.tools.fit.assess import Need
from cegrpo.training.chips import GIB

MARGIN = 0.1  # Of a chip's memory. With less to spare, a run may still fail.


def describe(result: dict[str, Any]) -> str:
    parts = (_memory(result), _time(result), _verdict(result))
    return "\n\n".join(text for part in parts if (text := "\n".join(part)))


def _memory(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{result['topology']}: {result['chips']} chip(s) on {result['hosts']} host(s), "
        f"{result['capacity_bytes'] / GIB:.2f} GiB usable on each. A run has {result['programs_in_all']} programs."
    )
    yield (
        "It samples on {replicas} replica(s) of {tensor} chip(s), each with {slots} slot(s) and {pages} pages of "
        "{page_tokens} tokens.\n"
    ).format(**result["sampler"])
    yield f"{'program':<22}{'rows x length':>14}{'own GiB':>9}{'beside':>8}{'total':>8}{'modelled time':>15}"
    needs = [Need(**fields) for fields in result["programs"]]
    for need in needs:
        own, beside, about = need.bytes / GIB, need.resident_bytes / GIB, "" if need.compiled else "~"
        shape = f"{need.rows} x {need.length}" if need.rows else ""
        sizes = f"{about + f'{own:.2f}':>9}{beside:>8.2f}{about + f'{own + beside:.2f}':>8}"
        excess = "" if need.fits else "  too much"
        yield f"{need.name:<22}{shape:>14}{sizes}{need.estimated_seconds * 1e3:>12.1f} ms{excess}"
    yield "\nA time is of one call, or of one pass of decoding. A size with ~ is an estimate."
    if not any(need.lowered for need in needs):
        yield "Nothing was compiled or lowered, as the arrays alone are too large."
    elif not result["has_compiler"]:
        yield "Nothing was compiled: these were only lowered for the TPU. Its compiler is in cegrpo's `tpu` extra."


def _time(result: dict[str, Any]) -> Iterator[str]:
    if not (step := result["step"]):
        return
    typical, stage = result["typical"], result["rl"]
    lengths = f"prompts of {typical['prompt']} tokens, responses of about {typical['response']} and no ties"
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in step["phase_seconds"].items())
    span = f"RL's {stage['steps']} steps" if stage["whole"] else f"Every {stage['steps']} RL steps"
    yield f"Modelled, not measured, on {result.get('workload') or lengths},"
    yield f"with an assumed {step['tokens_per_pass']:g} token(s) a pass:"
    yield f"- An RL step takes {step['seconds']:.1f} s, or {step['chip_seconds']:.0f} chip-seconds: {phases}."
    yield f"- {span} take {stage['hours']:.2f} hours, or {stage['chip_hours']:.1f} chip-hours."
    yield f"- A step has {step['passes']:.0f} passes, which read {step['cache_read_ratio']:.2f} times the cache needed."
    yield f"- Real tokens are {step['real_share']:.0%} of an RL update, and {result['real_share']['sft']:.0%} in SFT."
    yield f"- Left out: {', '.join(step['left_out'])}."


def _verdict(result: dict[str, Any]) -> Iterator[str]:
    subject = "It" if result["compiled"] else "By the estimate it"
    if not result["fits"]:
        yield f"{subject} does not fit."
    else:
        warning = " That is too little to count on." if result["spare_share"] < MARGIN else ""
        yield f"{subject} fits, with {result['spare_share']:.1%} of a chip's memory to spare.{warning}"
    yield from (f"- {line}." for line in result["advice"])
