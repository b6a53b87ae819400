"""Tasks of token ids for the small models, with how they line up stated by hand."""

from circuits.tasks.task import Task

PAIRED = Task(
    "paired",
    clean=((1, 5, 9, 14, 3, 22, 7, 30, 11), (1, 8, 2, 17, 6), (4, 12, 19, 25, 33, 2, 8)),
    corrupt=((1, 5, 9, 14, 4, 21, 7, 30, 11), (1, 8, 2, 17, 9), (4, 12, 19, 26, 33, 2, 8)),
    answers=((3,), (10,), (21,)),
    wrong=((4,), (2,), (35,)),
    metric="logit-difference",
)
PLAIN = Task("plain", PAIRED.clean)
# A longer stretch, a shorter one, one that the pair lacks, and a pair of one length.
UNEVEN = Task(
    "uneven",
    clean=((1, 5, 40, 41, 42, 7, 8), (1, 5, 43, 7, 8), (1, 5, 44, 7, 8), (1, 6, 45, 7, 8)),
    corrupt=((1, 5, 50, 51, 7, 8), (1, 5, 52, 53, 54, 7, 8), (1, 5, 7, 8), (1, 6, 55, 7, 8)),
    answers=(((3, 9, 4),), (10,), ((21, 22), (21, 23), 24), ((2, 6),)),
    wrong=(((3, 8),), ((11, 12),), (25,), ((2, 7),)),
    metric="logit-difference",
    positions=((("place", (2, 3, 4)),), *[(("place", (2,)),)] * 3),
)
LINED_UP = [[0, 1, 2, 2, 3, 4, 5], [0, 1, 4, 5, 6], [0, 1, 1, 2, 3], range(5)]
NAMES = [["other"] * 2 + ["place"] * n + ["place+1", "END"] for n in (3, 1, 1, 1)]
