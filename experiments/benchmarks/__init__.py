"""Speed and memory, each as a ratio to a peer or floor measured in the same run."""

NAMES = (
    "bucket_loss",
    "trainer",
    "slab_adamw",
    "balance",
    "memory",
    "joint_loss",
    "bridges",
    "launches",
)


def size_flags(name: str, *, quick: bool, large: bool = False) -> list[str]:
    if name == "launches":  # which counts, and times nothing
        return ["--quick"] if quick else []
    if quick:
        return ["--quick", "--rounds", "1"]
    # A GPU at its power limit slows down by a tenth, and the bucket loss is that near its floor.
    return ["--large", "--rounds", "7" if name == "bucket_loss" else "3"] if large else []
