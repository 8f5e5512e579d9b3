"""The base of `Array`. Its stub declares the members that other modules attach to `Array` at import."""


class AttachedMembers:
    __slots__ = ()
