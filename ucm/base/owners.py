"""Whose a block is. Keys are hashes, so without this nobody could find the blocks of one salt."""

from ucm.base.keys import digest_of, label_bytes

NO_OWNER = 0  # of blocks that have no salt
UNKNOWN_OWNER = 1  # of blocks in a format that names none. They may be anyone's, so each erasure takes them.


def owner_of(salt: str | bytes | None) -> int:
    """64 bits of a hash, which stand for the salt in files, remotes and calls."""
    if not (label := label_bytes("salt", salt)):
        return NO_OWNER
    return max(int.from_bytes(digest_of(b"owner", label)[:8], "little"), UNKNOWN_OWNER + 1)
