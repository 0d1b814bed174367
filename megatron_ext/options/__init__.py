"""Every option, typed. Nothing here imports torch, so `--help` stays fast."""
