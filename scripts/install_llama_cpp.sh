#!/bin/sh
# Installs conda-forge's llama.cpp for `vlm-demo bench --llama-cpp FOLDER`. Needs micromamba.
# On x86 it is built without AVX, so it reads a page far more slowly than llama.cpp can.
# Usage: install_llama_cpp.sh FOLDER
set -eu

folder=${1:?usage: install_llama_cpp.sh FOLDER}
# This build comes with convert_hf_to_gguf.py; build 9222 does not.
micromamba create --yes --prefix "$folder" --override-channels --channel conda-forge \
    'llama.cpp=8646=cpu*'
# The converter imports its makers' library for the file format, and looks for it here.
"${PYTHON:-python3}" -m pip install --no-deps --target "$folder/bin/gguf-py" gguf==0.19.0
