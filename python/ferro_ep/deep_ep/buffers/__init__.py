"""The two generations of DeepEP's buffer."""
