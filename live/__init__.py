"""What consumers touch: live subjects and HTTP."""
