"""The text of the user's turn."""

from collections.abc import Sequence
from string import ascii_uppercase

EXAMPLE_ENDING = """\
<action type="auxiliary">
N = ((Q[0] + R[0]) / 2, (Q[1] + R[1]) / 2)
plt.plot(*zip(P, N), "k--")
</action>
<think>The median to the hypotenuse is half as long as it, so PN = 5.</think>
<answer>5</answer>"""

INSTRUCTION = f"""\
Solve the problem by redrawing its diagram in code and reasoning from that code. Reply in four parts, in this order, \
with nothing before the first or after the last.

Part 1. One <perception> block: a Python program that redraws the diagram with Matplotlib. Give each point a name and \
coordinates, and draw every line, circle, mark and label that the image shows. Record only what is given: do not solve \
anything here. Write each line as "N: code", counting from 1 without gaps; indentation goes after that one space, and \
an empty line is "N:". Import only from matplotlib, numpy and math. No Markdown fences, files or input.

Part 2. One line that starts with "PLAN:" and outlines your approach without giving the result.

Part 3. The solution, as a series of these blocks in any order. Use at least two actions, never repeat one, and never \
put a tag inside another.
- <think>...</think> holds one step of reasoning.
- <action type="reference">...</action> quotes the 1 to 8 perception lines that your next step relies on, exactly and \
with their numbers.
- <action type="auxiliary">...</action> holds unnumbered Python that constructs or draws something new from the \
objects defined so far.
- <action type="coordinate">...</action> holds unnumbered Python that calls set_frame(origin, x_axis=None, unit=1), \
which is already defined and takes points or their names, and then assigns numeric coordinates in that frame.
The actions' code runs after the perception program and shares its variables. It must be complete, with no "..." in \
it. You will not see its output, so do each calculation in a <think>. Never state the result in an action.

Part 4. One <answer> block with only the final result: the option's letter if there are options, else the value.

An example of the form, for a different problem:
<perception>
1: import matplotlib.pyplot as plt
2: P, Q, R = (0, 0), (8, 0), (0, 6)
3: plt.plot(*zip(P, Q, R, P), "k-")
4: plt.text(4, -0.6, "8")  # PQ
5: plt.text(-0.6, 3, "6")  # PR
6: plt.plot([0.5, 0.5, 0], [0, 0.5, 0.5], "k-")  # right angle at P
</perception>
PLAN: Find the hypotenuse, then the median to it.
<action type="reference">
4: plt.text(4, -0.6, "8")  # PQ
5: plt.text(-0.6, 3, "6")  # PR
6: plt.plot([0.5, 0.5, 0], [0, 0.5, 0.5], "k-")  # right angle at P
</action>
<think>The legs are 8 and 6, so QR = 10.</think>
{EXAMPLE_ENDING}"""


def user_text(question: str, choices: Sequence[str] | None, instruction: str) -> str:
    """The question, a line for each lettered choice, and then the instruction if there is one."""
    if isinstance(choices, str):
        raise TypeError("choices must be a sequence of options, not one string")
    options = list(choices or ())
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"{len(options)} choices are more than there are letters")
    lines = [question, *(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))]
    return "\n".join([*lines, instruction] if instruction else lines)
