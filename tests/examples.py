"""A trace that earns the full reward and uses all four event types."""

TRACE = """\
<perception>
1: import matplotlib.pyplot as plt
2: A, B, C, D = (0, 0), (8, 0), (8, 6), (0, 6)
3:
4: for p, q in [(A, B), (B, C), (C, D), (D, A)]:
5:     plt.plot(*zip(p, q), "k-")
6: plt.text(4, -0.6, "8")  # AB
7: plt.text(8.2, 3, "6")  # BC
8: plt.text(7, 0.4, r"$90^\\circ$")  # ∠ABC
</perception>
PLAN: Join the diagonal, then measure from A to its midpoint.
<action type="reference">
6: plt.text(4, -0.6, "8")  # AB
7: plt.text(8.2, 3, "6")  # BC
</action>
<think>ABCD is a rectangle with BC < AB, and its centre O halves the diagonal AC.</think>
<action type="auxiliary">
O = ((A[0] + C[0]) / 2, (A[1] + C[1]) / 2)
plt.plot(*zip(A, O, C), "k--")
</action>
<action type="coordinate">
set_frame("A", x_axis="B")
centre = (4, 3)
</action>
<think>AO = √(4² + 3²) = 5.</think>
<answer>5</answer>"""

ANSWER = "5"
