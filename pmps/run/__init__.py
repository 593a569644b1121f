"""What surrounds the training loop: the folder, checkpoints, the log, several processes and stages."""
