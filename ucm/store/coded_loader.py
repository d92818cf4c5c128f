"""Where a load differs if its pages are not the stored bytes."""

from ucm.storage_backends.nvme.read import Cells
from ucm.store.part_loader import PartLoader
from ucm.store.request import Tile


class CodedLoader(PartLoader):
    def _copy_while_checking(self, tile: Tile, cells: Cells) -> bool:
        """Cells are verified first, and then decoded."""
        return False

    def _into(self, tier: int, tile: Tile) -> Tile:
        """A faster tier gets the stored bytes. Encoding the decoded pages again would give other ones."""
        has_room = self.targets[tier][tile.positions] != 0
        return super()._into(tier, tile)._replace(source=tile.packed.blocks(has_room))
