"""Parses the logic forms of Geometry3K and FormalGeo7K, such as `Equals(LengthOf(Line(A, B)), 2x+1)`."""

import dataclasses
import re

from cegrpo.runtime.errors import DataError

_MAX_BRACKETS = 100


@dataclasses.dataclass(frozen=True)
class Form:
    """A call such as `Line(A, B)`, or a leaf such as `2(x+1)`, whose text is its `head`."""

    head: str
    args: tuple["Form", ...] = ()

    @property
    def leaves(self) -> tuple[str, ...]:
        """The texts of all leaves, from left to right."""
        return tuple(leaf for arg in self.args for leaf in arg.leaves) if self.args else (self.head,)


def parse_form(text: str) -> Form:
    """The form that `text` spells, with runs of white space made one space. Text that is no call is a leaf."""
    if text.count("(") > _MAX_BRACKETS:
        raise DataError(f"a logic form has over {_MAX_BRACKETS} brackets")
    text = " ".join(text.split())
    call = re.fullmatch(r"([A-Za-z]\w{2,}) ?\((.*)\)", text)
    if not call or call[1] == "sqrt":
        return Form(text)
    args, depth = [""], 0
    for character in call[2]:
        if character in "({":
            depth += 1
        elif character in ")}":
            depth -= 1
        if depth < 0:  # As in `Mul(a,b)+Mul(c,d)`.
            return Form(text)
        if character == "," and depth == 0:
            args.append("")
        else:
            args[-1] += character
    return Form(call[1], tuple(parse_form(arg) for arg in args))
