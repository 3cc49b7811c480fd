#!/bin/sh
# Installs packages.txt: Tesseract, which reads Cyrillic, Korean and Arabic scans. The app runs
# without it, so this never fails, and never takes more rights than it was started with.
set -u

installed=$(tesseract --list-langs 2>/dev/null | grep -cE '(^|/)(ara|Arabic|Cyrillic|Hangul)$')
[ "$installed" -ge 4 ] && exit 0

packages=$(xargs <"$(dirname "$0")/../packages.txt")
if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends $packages >/dev/null && exit 0
fi
echo "To read Cyrillic, Korean and Arabic scans, run \`sudo apt-get install $packages\`" \
    "or \`brew install tesseract-lang\`." >&2
