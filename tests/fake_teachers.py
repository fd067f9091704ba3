"""Teachers for `fake_endpoint.serve` that know the playground's traces."""

import io

from PIL import Image

import cegrpo
from cegrpo.tasks.geometry.trace import number_lines


def pixels(image):
    return Image.open(io.BytesIO(image)).convert("RGB").tobytes()


def knowing(problems):
    """A reply function for both teachers. It knows a problem by what it is sent: the image, or program and question."""
    programs, solutions = {}, {}
    for problem in problems:
        perception = cegrpo.parse(problem.trace).perception
        programs[pixels(problem.image)] = "\n".join(["```python", *perception, "```"])
        solutions["\n".join(number_lines(perception)), problem.question] = problem.trace.partition("</perception>")[2]

    def reply(request):
        if request.images:
            return programs[pixels(request.images[0])]
        return next(text for parts, text in solutions.items() if all(part in request.text for part in parts))

    return reply
