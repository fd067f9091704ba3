"""The text of the `trained` case's trunks: a problem, and the start of a solution for the branches to continue."""

# Each is cut to the case's length, so each solution must run past it.
PROBLEMS = (
    (
        "A ladder 13 metres long leans against a vertical wall, with its foot 5 metres from the wall on level ground. "
        "The foot slips until it is 12 metres from the wall. How far does the top of the ladder slide down, and how "
        "does the area of the triangle under the ladder change? Explain every step in detail, as you would to a "
        "student who is new to geometry.",
        " The wall, the ground and the ladder form a right triangle, and the ladder is its hypotenuse. We will look at "
        "the two positions one after the other, and then compare them.\n\n"
        "1. **The first position.** By the Pythagorean theorem, the square of the height is 169 - 25 = 144. So the top "
        "of the ladder starts 12 metres above the ground.\n\n"
        "2. **The second position.** Slipping does not change the length of the ladder, so we can use the same theorem "
        "again, this time with the longer distance along the ground as the known leg.",
    ),
    (
        "In a circle with centre O, the segment AB is a diameter and C is another point on the circle. The angle CAB "
        "is 35 degrees. The tangent at C meets the line AB at D. Find the angles ABC, COB and CDO. Name each theorem "
        "that you use, say why it applies here, and finish by checking your answer in a second way.",
        " We need three facts about circles: an angle inscribed in a semicircle is a right angle, a central angle is "
        "twice the inscribed angle on the same arc, and a tangent is perpendicular to the radius at the point of "
        "contact.\n\n"
        "1. **Angle ABC.** Since AB is a diameter, the angle ACB is 90 degrees. The angles of a triangle add up to 180 "
        "degrees, which leaves 55 degrees for the angle at B.\n\n"
        "2. **Angle COB.** This angle has its vertex at the centre, and it stands on the same arc as the angle that "
        "we were given, so the second of our three facts tells us its size.",
    ),
)
