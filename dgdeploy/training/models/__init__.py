"""The classifier network: backbones, heads, their structure, and checkpoint import."""
