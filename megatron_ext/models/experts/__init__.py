"""What runs a mixture of experts: routing, moving tokens to their experts, and the experts' adapters."""
