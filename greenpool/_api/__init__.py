"""What users hold: pools, leases, scopes and keys."""
