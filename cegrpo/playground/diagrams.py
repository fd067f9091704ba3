"""A puzzle's diagram, as pixels and as the code that redraws it."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.text import Text
from PIL import Image

from cegrpo.playground.figures import Figure
from cegrpo.playground.puzzles import Puzzle, describe

PIXELS = 128
JITTER = 0.2  # Of a label's place, in the figure's units; about two pixels.


def draw(puzzle: Puzzle, rng: np.random.Generator) -> Image.Image:
    canvas, background, label = _background(puzzle.figure)
    canvas.restore_region(background)
    for name, value in puzzle.labels.items():
        label.set(position=label_place(puzzle.figure, name) + rng.uniform(-JITTER, JITTER, 2), text=_text(name, value))
        label.draw(canvas.get_renderer())
    return Image.fromarray(np.array(canvas.buffer_rgba())[..., :3])


def program(points: dict[str, tuple[int, int]], paths: tuple[str, ...], labels: list[str]) -> list[str]:
    """Perception code, given the lines that draw the labels."""
    names = ", ".join(points)
    return [
        "import matplotlib.pyplot as plt",
        f"{names} = {', '.join(map(str, points.values()))}",
        *(polyline(path, "k-") for path in paths),
        f'for n, p in zip("{"".join(points)}", [{names}]): plt.text(*p, n)',
        *labels,
        'plt.axis("off")',
    ]


def perception(puzzle: Puzzle) -> list[str]:
    figure = puzzle.figure
    labels = [label_line(name, value, *map(round, label_place(figure, name))) for name, value in puzzle.labels.items()]
    return program(figure.points, figure.paths, labels)


def polyline(path: str, style: str) -> str:
    return f'plt.plot(*zip({", ".join(path)}), "{style}")'


def label_line(name: str, value: int, x: int, y: int) -> str:
    return f'plt.text({x}, {y}, "{_text(name, value)}")  # {describe(name)}'


def _text(name: str, value: int) -> str:
    return f"{value}°" if len(name) == 3 else str(value)


@functools.cache
def label_place(figure: Figure, name: str) -> np.ndarray:
    """Above a length's middle, or on an angle's bisector: the narrower the angle, the farther out."""
    points = np.array([figure.points[point] for point in name], float)
    if len(name) == 2:
        return points.mean(0) + np.array([0, 1.2])
    arms = points[[0, 2]] - points[1]
    arms /= np.linalg.norm(arms, axis=1, keepdims=True)
    half_sine = np.linalg.norm(arms[0] - arms[1]) / 2
    return points[1] + arms.sum(0) / np.linalg.norm(arms.sum(0)) * (0.6 + 1.1 / half_sine)


@functools.cache
def _background(figure: Figure) -> tuple[FigureCanvasAgg, object, Text]:
    """The figure without its labels, drawn once, and a text to stamp them with."""
    canvas = FigureCanvasAgg(Canvas(figsize=(1, 1), dpi=PIXELS, facecolor="white"))
    axes: Axes = canvas.figure.add_axes((0, 0, 1, 1), xlim=(-1, 13), ylim=(-1, 13))
    axes.set_axis_off()
    style = {"ha": "center", "va": "center", "family": "DejaVu Sans", "color": "black"}
    for path in figure.paths:
        axes.plot(*zip(*(figure.points[name] for name in path), strict=True), "k.-", linewidth=0.5, markersize=1)
    for name, (x, y) in figure.points.items():
        axes.text(x, y + (0.7 if y > 6 else -0.9), name, style, size=5)
    label = axes.text(0, 0, "", style, size=6.5, weight="bold")
    canvas.draw()
    return canvas, canvas.copy_from_bbox(canvas.figure.bbox), label
