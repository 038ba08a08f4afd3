"""What wraps a network, or its outputs."""
