"""The tools that families build models with: checked access to a checkpoint, and readers for the usual parts."""
