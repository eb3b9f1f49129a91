"""Whether one picture could be another, resized and recompressed.

A small difference is not enough, since any two tiles of calm sea have that. A copy must also share
its original's detail, and differ from it only in ways that resizing and JPEG can explain.
"""

import numpy as np

from regraft.analysis.signatures import SIDE, brightness_of, colour_of

_WAVES = np.arange(SIDE, dtype=np.float32)
_DCT = (np.cos(np.pi * _WAVES[:, None] * (_WAVES + 0.5) / SIDE) * np.sqrt(2 / SIDE)).astype(np.float32)
_DCT[0] /= np.sqrt(2)

_SKETCH_SIDE = 6
_AT_ONCE = 512
_SMALLEST_SIDE = 12  # pixels; below this, JPEG changes a picture more than different subjects differ

# What damage to expect, in levels of 255. The limits allow for half size at JPEG quality 50.
_JPEG_NOISE = 5.0  # in each of a picture's coarse frequencies
_SIGNATURE_NOISE = 0.3
_RESIZE_ERROR, _DECODE_ERROR = 0.6, 0.25  # the share of a picture's finest detail that goes astray
_DRAFTED_FROM, _DRAFT_SIZE = 1200, np.array([[600, 600]])  # pixels; no draft is smaller
_SURVIVING_DETAIL = 0.3  # the frequency, of the finest possible, where JPEG starts to discard
_OVERALL_LIMIT, _LOCAL_LIMIT = 1.7, 6.5  # in multiples of the expected damage
_FAINTEST_GRAIN, _RESIZED_GRAIN = 0.001, 500.0  # variances; the second for a picture of one pixel
_LEVEL_SHIFT = 2.0  # of the mean brightness or colour
_SHARED_DETAIL = 5.5  # standard deviations past what unrelated pictures share


def sketch(signatures: np.ndarray) -> np.ndarray:
    """uint8 (N, K) -> short float vectors (N, D) that lie close together for copies."""
    sketches = []
    for start in range(0, len(signatures), _AT_ONCE):
        block = signatures[start : start + _AT_ONCE]
        spectrum = _DCT[:_SKETCH_SIDE] @ brightness_of(block) @ _DCT[:_SKETCH_SIDE].T / SIDE
        level, pattern = np.split(spectrum.reshape(len(block), -1), [1], axis=1)
        contrast = np.linalg.norm(pattern, axis=1, keepdims=True) + 0.05
        levels = np.hstack([level - 128, contrast, colour_of(block).mean(axis=(2, 3))])
        # Scaled to one length, the pattern of a flat picture counts as much as that of a vivid one.
        sketches.append(np.hstack([pattern / contrast, levels / 16]))
    return np.concatenate(sketches)


def are_copies(signatures: np.ndarray, sizes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Booleans (P,) for pairs (P, 2) of rows of signatures (N, K) and of widths and heights (N, 2)."""
    verdicts = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _AT_ONCE):
        places = np.arange(start, min(start + _AT_ONCE, len(pairs)))
        # Cheapest first: each check sees only the pairs that passed the last.
        for check in (_same_colours, _damage_explains_difference, _share_detail, _no_grain_of_their_own):
            a, b = pairs[places].T
            places = places[check(signatures[a], signatures[b], sizes[a], sizes[b])]
            if not len(places):
                break
        verdicts[places] = True
    return verdicts


def _same_colours(a: np.ndarray, b: np.ndarray, size_a: np.ndarray, size_b: np.ndarray) -> np.ndarray:
    side = np.minimum(size_a, size_b).min(axis=1)
    change = colour_of(a) - colour_of(b)
    # JPEG keeps colour in blocks of 16 pixels, so it bleeds far in a small picture.
    return (
        (side >= _SMALLEST_SIDE)
        & (np.abs(change.mean(axis=(2, 3))).max(axis=1) <= _LEVEL_SHIFT)
        & (np.abs(change).max(axis=(1, 2, 3)) * side <= 4 * side + 400)
    )


def _damage_explains_difference(
    a: np.ndarray, b: np.ndarray, size_a: np.ndarray, size_b: np.ndarray
) -> np.ndarray:
    first, second = brightness_of(a), brightness_of(b)
    change = first - second
    # Rounding shifts a picture a little, but never evenly: an even shift is a different exposure.
    evenly = np.abs(change.mean(axis=(1, 2))) > np.minimum(_LEVEL_SHIFT, 0.45 + 2 * change.std(axis=(1, 2)))

    smaller = np.minimum(size_a, size_b)
    fineness = _fineness(smaller)
    kept = _fade(fineness / _SURVIVING_DETAIL)
    noise = np.hypot(_JPEG_NOISE * SIDE / np.sqrt(smaller.prod(axis=1, dtype=float)), _SIGNATURE_NOISE)
    error = np.where((size_a == size_b).all(axis=1), _DECODE_ERROR, _RESIZE_ERROR)
    # A large JPEG is decoded at a fraction of its size, rounded up, which stretches it by up to a pixel.
    drafted = np.maximum(size_a, size_b).min(axis=1) >= _DRAFTED_FROM
    astray = np.maximum(error[:, None, None] * fineness, drafted[:, None, None] * _fineness(_DRAFT_SIZE))
    expected = np.hypot(noise * _rms(kept), _rms(kept * astray * _spectrum(first + second) / 2))
    residue = _DCT.T @ (kept * _spectrum(change)) @ _DCT
    return (
        ~evenly
        & (_rms(residue) <= _OVERALL_LIMIT * expected)
        & (np.abs(residue).max(axis=(1, 2)) <= _LOCAL_LIMIT * expected)
    )


def _share_detail(a: np.ndarray, b: np.ndarray, size_a: np.ndarray, size_b: np.ndarray) -> np.ndarray:
    """Whether the two rise and fall together in more frequencies than chance allows."""
    votes = (_spectrum(brightness_of(a)) * _spectrum(brightness_of(b))).reshape(len(a), -1)[:, 1:]
    # Capped, so that a shared gradient, which is a few strong frequencies, proves nothing.
    cap = np.sort(np.abs(votes), axis=1)[:, -(SIDE**2) // 14, None]
    weights = _fade(_fineness(np.minimum(size_a, size_b)))
    votes = np.clip(votes, -cap, cap) * weights.reshape(len(a), -1)[:, 1:]
    return votes.sum(axis=1) > _SHARED_DETAIL * np.sqrt(np.square(votes).sum(axis=1) + 1e-4)


def _no_grain_of_their_own(
    a: np.ndarray, b: np.ndarray, size_a: np.ndarray, size_b: np.ndarray
) -> np.ndarray:
    """Two takes of one scene each have their own noise in its quiet parts. A copy has the same, or less."""
    first, second = _grain(a), _grain(b)
    energy = _pool(np.square(first) + np.square(second))
    quiet = energy <= np.median(energy, axis=1, keepdims=True)
    own_a, own_b, shared = (
        (_pool(product) * quiet).mean(axis=1) for product in (first * first, second * second, first * second)
    )
    weaker, stronger = np.minimum(own_a, own_b), np.maximum(own_a, own_b)
    # Resizing moves JPEG's blocks, which gives a copy some grain of its own: the fewer pixels, the more.
    pixels = np.minimum(size_a, size_b).prod(axis=1, dtype=float)
    faintest = _FAINTEST_GRAIN + np.where((size_a == size_b).all(axis=1), 0, _RESIZED_GRAIN / pixels)
    both_grainy = (weaker > faintest) & (weaker > 0.4 * stronger)
    unrelated = shared < 0.35 * np.sqrt(own_a * own_b)
    has_subject = energy.mean(axis=1) > 20 * (own_a + own_b)  # if grain is all, shared detail has settled it
    return ~(both_grainy & unrelated & has_subject)


def _grain(signatures: np.ndarray) -> np.ndarray:
    """Each thumbnail pixel less the mean of its four neighbours (N, SIDE - 2, SIDE - 2)."""
    pixels = brightness_of(signatures)
    around = pixels[:, :-2, 1:-1] + pixels[:, 2:, 1:-1] + pixels[:, 1:-1, :-2] + pixels[:, 1:-1, 2:]
    return pixels[:, 1:-1, 1:-1] - around / 4


def _pool(values: np.ndarray) -> np.ndarray:
    """Means of 2 × 2 cells, flattened."""
    pairs = values[:, ::2] + values[:, 1::2]
    return (pairs[:, :, ::2] + pairs[:, :, 1::2]).reshape(len(values), -1) / 4


def _spectrum(thumbnails: np.ndarray) -> np.ndarray:
    return _DCT @ thumbnails @ _DCT.T


def _fineness(sizes: np.ndarray) -> np.ndarray:
    """Each thumbnail frequency (N, SIDE, SIDE) as a share of the finest that pictures of these sizes hold."""
    width, height = sizes.T.astype(np.float32)[..., None, None]
    return np.sqrt(np.square(_WAVES / width) + np.square(_WAVES[:, None] / height))


def _fade(distance: np.ndarray) -> np.ndarray:
    return np.exp(-np.minimum(np.square(distance), 20))  # smaller values would be denormal, and slow


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=(1, 2)))
