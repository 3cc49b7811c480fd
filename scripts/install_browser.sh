#!/bin/sh
# Gives the browser tests a Chromium: the one installed, else Debian's, else Playwright's.
# Usage: install_browser.sh [VIRTUAL_ENVIRONMENT/bin]    (only Playwright's needs the folder)
set -eu

for browser in "${CHROMIUM:-}" chromium-headless-shell chromium chromium-browser; do
    command -v "$browser" >/dev/null && exit 0
done
# Ubuntu's package is only a pointer to a snap.
if grep -qs '^ID=debian' /etc/os-release; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends chromium-headless-shell fonts-liberation
elif [ $# = 1 ]; then
    "$1/playwright" install --with-deps chromium
fi
