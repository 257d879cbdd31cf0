"""SGLang: how it makes a model (adapter), and its loader and scheduler (loader)."""
