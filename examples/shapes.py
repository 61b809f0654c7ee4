"""Noisy drawings of four shapes: the data of the demo's classifier."""

import numpy as np

NAMES = ("circle", "square", "triangle", "cross")
SIZE = 32


def draw(rng: np.random.Generator, label: int) -> np.ndarray:
    """One outline at a random place, size and angle, as a [1, SIZE, SIZE] image."""
    radius, angle = rng.uniform(8, 12), rng.uniform(0, 2 * np.pi)
    row, column = (SIZE - 1) / 2 + rng.uniform(-3, 3, 2)
    y, x = np.mgrid[:SIZE, :SIZE]
    points = (x - column + 1j * (y - row)) * np.exp(1j * angle)

    def polygon(sides: int) -> np.ndarray:
        normals = np.exp(2j * np.pi * np.arange(sides) / sides)
        return (points[..., None] * normals).real.max(-1) - radius * np.cos(np.pi / sides)

    if NAMES[label] == "circle":
        distance = abs(points) - radius
    elif NAMES[label] == "cross":
        distance = np.maximum(np.minimum(abs(points.real), abs(points.imag)), abs(points) - radius)
    else:
        distance = polygon(4 if NAMES[label] == "square" else 3)
    ink = np.clip(1.5 - abs(distance), 0, 1)
    return (ink + rng.normal(0, 0.15, ink.shape))[None].astype(np.float32)


def samples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Images and their labels."""
    labels = rng.integers(len(NAMES), size=count)
    return np.stack([draw(rng, label) for label in labels]), labels
