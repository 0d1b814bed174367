"""The fused head, linear layers and the fast operations under them. `ops` is the way in."""
