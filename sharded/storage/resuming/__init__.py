"""What lets a save go on where it stopped: its manifest, and its record of the finished chunks."""
