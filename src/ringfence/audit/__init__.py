"""The insides of `ringfence audit`. Programs should read the command's JSON, which is versioned.

`sources` finds and reads files, `scan` notes the `facts` of each, `flow` follows names, calls and
values from file to file, `rules` decides what is a `finding`, and `report`, `sarif` and `baseline`
write them.
"""

__all__: list[str] = []
