"""What the runtime and the planner must agree on: settings, sizes, decisions and support. Imports no torch."""
