"""From a name or a file to problems, tokens and batches, and from an output to a score."""
