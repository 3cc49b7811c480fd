#!/bin/sh
# Builds the environment for `vlm-demo bench --openvino FOLDER/bin/python`. It has to be a separate
# one, because optimum-intel needs an older transformers.
# Usage: install_openvino.sh FOLDER
set -eu

folder=${1:?usage: install_openvino.sh FOLDER}
"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/pip" install torch==2.13.0 transformers==4.57.6 'optimum-intel==2.2.*' \
    openvino nncf pillow num2words
"$folder/bin/pip" uninstall --yes openvino-telemetry  # optional, and it reports usage
# A torchvision built for another torch breaks transformers, which can do without it.
"$folder/bin/python" -c 'import torchvision' 2>/dev/null || "$folder/bin/pip" uninstall --yes torchvision
