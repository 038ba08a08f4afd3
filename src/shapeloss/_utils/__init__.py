"""What every layer shares: precision, devices, spacing and checks on values."""
