"""The families of inputs. Each file here lists its own in `FAMILIES`, and `plan` finds them."""
