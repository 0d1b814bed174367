"""`demo`: SFT and then DPO on bundled, model-written sample data."""
