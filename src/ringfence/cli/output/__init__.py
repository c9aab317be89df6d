"""What the commands print, made safe for a terminal."""
