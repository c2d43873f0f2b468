"""What a run keeps on disk: its workdir, its checkpoints and its lease."""
