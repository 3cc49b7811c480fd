#!/bin/sh
# Installs packages.txt: Tesseract, which reads Cyrillic, Korean and Arabic scans. The app runs
# without it, so this neither asks for a password nor fails.
set -u

installed=$(tesseract --list-langs 2>/dev/null | grep -cE '(^|/)(ara|Arabic|Cyrillic|Hangul)$')
[ "$installed" -ge 4 ] && exit 0

packages=$(xargs <"$(dirname "$0")/../packages.txt")
as_root=$([ "$(id -u)" = 0 ] || echo sudo --non-interactive)
if command -v apt-get >/dev/null && $as_root true 2>/dev/null; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends $packages >/dev/null && exit 0
fi
echo "To read Cyrillic, Korean and Arabic scans, run \`sudo apt-get install $packages\`" \
    "or \`brew install tesseract-lang\`." >&2
