"""The training loop, objectives, reference scores and metrics."""
