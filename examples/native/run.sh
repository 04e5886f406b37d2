#!/bin/sh
# From a PyTorch reference to a verdict on a C kernel. It writes its files to the current folder.
set -eu
here=$(dirname "$0")

python "$here/save_budget.py"
ulprit judge row_sums.safetensors --write-inputs inputs

"${CC:-cc}" -O2 -o narrow "$here/row_sums.c"
./narrow inputs/x.bin narrow.bin
ulprit judge row_sums.safetensors narrow.bin || echo "exit status $?"

"${CC:-cc}" -O2 -DLANE=float -o fixed "$here/row_sums.c"
./fixed inputs/x.bin > fixed.txt
ulprit judge row_sums.safetensors fixed.txt
