"""A conformance kit for slicers."""

from fe_slicing.testing._slicers import check_slicer

__all__ = ["check_slicer"]
