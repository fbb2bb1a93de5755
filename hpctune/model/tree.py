"""The tree along which nodes talk. Node 0 is its root, so no node's work grows with the job."""

FAN_OUT = 8


def parent_of(node: int) -> int:
    return max(0, (node - 1) // FAN_OUT)


def has_children(node: int, node_count: int) -> bool:
    return node * FAN_OUT + 1 < node_count


def depth_of(node: int) -> int:
    return 0 if node <= 0 else 1 + depth_of(parent_of(node))
