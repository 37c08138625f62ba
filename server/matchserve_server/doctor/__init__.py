"""`matchserve doctor`. It needs no package but msgspec, and survives a library that crashes."""
