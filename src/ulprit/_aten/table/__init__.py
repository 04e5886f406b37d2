"""The rules of the ops, one file for each family. This is the only place that names ATen ops."""
