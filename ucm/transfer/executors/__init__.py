"""Private. Each executor runs the parts of a plan that its hardware can."""
