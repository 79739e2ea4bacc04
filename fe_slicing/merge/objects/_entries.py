"""The entries of a record beside its coordinates: scores, classes and text, under their usual names too."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._records import title

_SCORES = re.compile("score|conf|prob|logit", re.IGNORECASE)
_CLASSES = re.compile("label|class|cls|categ|cat_?id", re.IGNORECASE)
_WORDS = re.compile("text|word|token|transcri", re.IGNORECASE)
_IDS = re.compile("(^|_)(uu|gu)?ids?$", re.IGNORECASE)  # Names of ids, which may differ between two views.


def scores_of(found: Found, name: Any, taken: Collection[Any]) -> np.ndarray:
    """The objects' scores, or zeros. `taken` has the entries that other arguments name."""
    column = _named(found, "scores", name, 0)
    if column is None and name is not None:
        usual = [other for other in _matching(found, _SCORES, taken) if _is_single(found.columns[other], "fiuV")]
        if len(usual) > 1:
            raise SlicingError(
                f"the record has no entry {name!r}, and any of {usual} could be the scores. Name one, as in "
                f"scores={usual[0]!r}, or pass scores=None."
            )
        column = found.columns[usual[0]].ravel() if usual else None
    if column is None:
        return np.zeros(len(found.lengths))
    found.refuse_nan("a score", column := column.astype(float))
    return column


def kinds_of(found: Found, name: Any, taken: Collection[Any]) -> np.ndarray:
    """A number for each pair of a sample and a class."""
    kinds, named = found.samples, _named(found, "labels", name, 1)
    if name is None or _is_words(found, name):  # Words are compared more leniently, through `texts_of`.
        return kinds
    for labels in _usual_classes(found, taken) if named is None else [named]:
        if labels.dtype.kind in "fV" and len(odd := labels[labels.astype(float) % 1 != 0]):
            raise SlicingError(
                f"an object has the class {odd[0]}, which is no whole number. In an array, the box comes first, then "
                "the score, then the class. To merge across classes, pass labels=None."
            )
        distinct, numbers = np.unique(labels, return_inverse=True)
        kinds = kinds * len(distinct) + numbers
    return kinds


def texts_of(found: Found, labels: Any, taken: Collection[Any]) -> np.ndarray:
    """A number for each object's text. Every entry of text counts, unless `labels` names another entry or is None."""
    names = [name for name in found.columns if labels == "labels" and name not in taken and not _IDS.search(str(name))]
    texts = np.zeros(len(found.lengths), np.int64)
    for name in [labels] if _is_words(found, labels) else names:
        if _is_text(column := found.columns[name]):
            # A recogniser's capitals and punctuation depend on where its piece begins.
            plain = [re.sub(r"^\W+|\W+$", "", text.casefold()) or text for text in map(str, column.ravel().tolist())]
            distinct, numbers = np.unique(plain, return_inverse=True)
            texts = np.unique(texts * len(distinct) + numbers, return_inverse=True)[1]
    return texts


def _is_text(column: np.ndarray) -> bool:
    return _is_single(column, "OSU") and isinstance(column.flat[0], str | bytes)


def _is_words(found: Found, name: Any) -> bool:
    """Whether an entry has what a model read or heard. Unlike a class, that may be wrong in a fragment."""
    return name in found.columns and bool(_WORDS.search(str(name))) and _is_text(found.columns[name])


def _usual_classes(found: Found, taken: Collection[Any]) -> list[np.ndarray]:
    """The class columns of a record without "labels". Several may do, such as "class_id" and "class_name"."""
    columns, names = found.columns, _matching(found, _CLASSES, taken)
    single = [name for name in names if _is_single(columns[name], "fiubVOSU")]
    if usual := [name for name in single if not _SCORES.search(name)]:
        return [columns[name].ravel() for name in usual]
    unnamed = [name for name in columns if isinstance(name, int) and _is_single(columns[name], "iuOSU")]
    if doubtful := [name for name in (*names, *unnamed) if name not in single and name not in taken]:
        raise SlicingError(
            f"the record has no entry 'labels', but its entry {doubtful[0]!r} may tell classes apart. Name an entry "
            "with one class for each object as `labels`. To merge across classes, pass labels=None."
        )
    return []


def _matching(found: Found, pattern: re.Pattern[str], taken: Collection[Any]) -> list[Any]:
    names = (name for name in found.columns if isinstance(name, str) and name not in taken)
    return [name for name in names if pattern.search(name) and not re.search("key_?point|kpt|mask", name, re.I)]


def _is_single(column: np.ndarray, dtype_kinds: str) -> bool:
    return column.size == len(column) and column.dtype.kind in dtype_kinds


def _named(found: Found, argument: str, name: Any, position: int) -> np.ndarray | None:
    """The entry that an argument names. Its default, the argument's own name, may be missing.

    In a bare array, the default is the column at `position` after the box.
    """
    columns = found.columns
    if None in columns and name == argument:
        return next(iter(columns[None].T[found.width + position :]), None)
    if name is None or (name == argument and name not in columns):
        return None
    if (column := entry_of(found, argument, name)).size != len(column):
        raise SlicingError(f"{title(name)} has rows of shape {column.shape[1:]}. Give each object one value.")
    return column.ravel()


def entry_of(found: Found, argument: str, name: Any) -> np.ndarray:
    if name not in found.columns:
        has = "is a bare array" if None in found.columns else f"has only {list(found.columns)}"
        raise SlicingError(f"`{argument}` names the entry {name!r}, but the record {has}. Correct one or the other.")
    return found.columns[name]
