"""What the NVIDIA cards of this process can do."""

import jax


def has_capability(major: int, minor: int) -> bool:
    """Whether every card is this recent. With no card, a CUDA program is being compiled for another machine."""
    cards = [device for device in jax.local_devices() if device.platform == "gpu"]
    return all(tuple(map(int, card.compute_capability.split("."))) >= (major, minor) for card in cards)
