"""The ways in which data lies on disk.

A layout is a file or a folder here that has `find(search)`, which gives a `Dataset` or None, and an
`ORDER`. All are asked, from the lowest `ORDER` up, until one finds something. So a layout imports a
slow library only once it has met its own files.
"""
