"""What families build models with: named access to a checkpoint, and the parts that several of them share."""
