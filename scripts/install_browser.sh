#!/bin/sh
# Gives the browser tests a Chromium: the one installed, else Debian's, else Playwright's.
# Usage: install_browser.sh VIRTUAL_ENVIRONMENT/bin
set -eu

if [ -n "${CHROMIUM:-}" ] || command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then
    exit 0
fi
# Ubuntu's package is only a pointer to a snap.
if grep -qs '^ID=debian' /etc/os-release; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
else
    "$1/playwright" install --with-deps chromium
fi
