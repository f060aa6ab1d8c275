"""DeepEP's buffer classes: V1's, V2's and 2.5's."""
