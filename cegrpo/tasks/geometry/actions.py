"""Which of a trace's actions are valid. The text is checked here, and what the code does in the sandbox."""

import re
from collections.abc import Sequence

from cegrpo.tasks.geometry.trace import Trace
from cegrpo.tasks.sandbox.program import Program, Step, Verdict

MAX_CITED_LINES = 8

# The model's code is never given to Python's parser in this process, which deep nesting can crash.
# Closing quotes are optional, so that a match never fails late and the scan stays linear.
_COMMENT_OR_STRING = re.compile(r"""#.*|("{3}|'{3})(?s:.*?)(?:\1|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?""")
_IMPORT = re.compile(r"(?:import|from)\s")


def program_of(trace: Trace) -> Program:
    """The perception program, then the code of each action that has any."""
    steps = [Step(action.kind, action.body) for action in trace.actions if action.kind != "reference"]
    return (Step("perception", "\n".join(trace.perception)), *steps)


def action_faults(trace: Trace, verdict: Verdict) -> list[str | None]:
    """For each action, None if it is valid, else why not. `verdict` is the sandbox's on `program_of(trace)`."""
    if verdict[0]:
        return ["the perception program failed"] * len(trace.actions)
    outcomes = iter(verdict[1:])
    return [
        _reference_fault(action.body, trace.perception)
        if action.kind == "reference"
        else _code_fault(action.body, next(outcomes))
        for action in trace.actions
    ]


def _reference_fault(body: str, perception: Sequence[str]) -> str | None:
    cited = [line.partition(":") for line in body.split("\n") if line.strip()]
    if not 1 <= len(cited) <= MAX_CITED_LINES:
        return f"it must cite 1 to {MAX_CITED_LINES} lines"
    lines = {str(number): code.strip() for number, code in enumerate(perception, 1)}
    if not all(colon and lines.get(number.strip()) == code.strip() for number, colon, code in cited):
        return "it cites a line that is not in the perception program"
    if all(_only_imports(code) for _, _, code in cited):
        return "it cites only blank lines and imports"
    return None


def _code_fault(body: str, outcome: str | None) -> str | None:
    code = _COMMENT_OR_STRING.sub("", body)
    if "..." in code:
        return "it has a ... in place of code"
    return outcome or ("it only imports" if _only_imports(code) else None)


def _only_imports(code: str) -> bool:
    statements = (statement.strip() for statement in re.split(r"[;\n]", code))
    return all(_IMPORT.match(statement) for statement in statements if statement)
