"""Give new files the store root's group, mode and ACL, so that a writer's umask and group do not change access."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from typing import NamedTuple

_ACL = "system.posix_acl_access"
_ENTRY, _OWN_GROUP, _NAMED_GROUP = struct.Struct("<HHI"), 4, 8  # tag, permissions and id, after a version


class Access(NamedTuple):
    owner: int
    group: int
    mode: int
    acl: bytes | None

    @classmethod
    def of(cls, root: str) -> Access:
        status, acl = os.stat(root), None
        with suppress(OSError):
            acl = os.getxattr(root, _ACL)
        return cls(status.st_uid, status.st_gid, status.st_mode, acl)

    def give(self, descriptor: int, bits: int) -> None:
        """Give an open file this owner, group, ACL and mode (within `bits`), as far as the mount and user allow."""
        with suppress(OSError):
            os.fchown(descriptor, self.owner if os.geteuid() == 0 else -1, self.group)
        # Give a different group no more than everyone else has. With an ACL, the group's bits are only its mask.
        mode = self.mode & ~0o070 | self.mode & (self.mode & 0o007) << 3
        with suppress(OSError):
            same_group = os.fstat(descriptor).st_gid == self.group
            if self.acl:
                os.setxattr(descriptor, _ACL, self.acl if same_group else self._acl_for_another_group(self.acl))
            if same_group or self.acl:
                mode = self.mode
        with suppress(OSError):
            os.fchmod(descriptor, mode & bits)

    def _acl_for_another_group(self, acl: bytes) -> bytes:
        """Return the ACL with the store's group as a named entry, and the file's group limited to others' rights."""
        entries = list(_ENTRY.iter_unpack(acl[4:]))
        named = [(_NAMED_GROUP, may, self.group) for tag, may, _ in entries if tag == _OWN_GROUP]
        kept = [(tag, may & self.mode if tag == _OWN_GROUP else may, who) for tag, may, who in entries]
        distinct = {(tag, who): may for tag, may, who in named + kept}
        return acl[:4] + b"".join(_ENTRY.pack(tag, may, who) for (tag, who), may in sorted(distinct.items()))

    def give_folder(self, folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            self.give(descriptor, 0o7777)
        finally:
            os.close(descriptor)
