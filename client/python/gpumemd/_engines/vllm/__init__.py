"""vLLM: its front end (config), workers (loader, worker, adapter) and engine core (core)."""
