"""What every part uses: errors, files, digests, progress and the hub."""
