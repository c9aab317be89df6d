"""The insides of `ringfence audit`. Programs should read the command's JSON, which is versioned.

`sources` finds and reads files, `scan` notes what each one defines and does, `link` follows names
from file to file, `rules` decides what is a `finding`, and `report` and `baseline` write them.
"""

__all__: list[str] = []
