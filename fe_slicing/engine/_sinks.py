"""The last step of every call: finished blocks go to a sink. A plain call has one block, and keeps it in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from fe_slicing.config._arguments import Key
from fe_slicing.engine._mergers import Mergers
from fe_slicing.geometry._parts import Region


class Block(NamedTuple):
    """A region that a sink gets in one go.

    Attributes:
        name: Whatever the sink knows the block by.
        region: Its cells.
        indices: The pieces that it needs, in order. Once the last of them has run, its cells are final.
    """

    name: Any
    region: Region
    indices: Sequence[int]


class Sink(Protocol):
    def write(self, block: Block, values: dict[Key, Any], mergers: Mergers) -> None:
        """Take each output's values in a block, which are empty if no piece ran, and the mergers that made them."""


class InMemory:
    """The sink of a plain call."""

    def write(self, block: Block, values: dict[Key, Any], mergers: Mergers) -> None:
        self.values, self.mergers = values, mergers
