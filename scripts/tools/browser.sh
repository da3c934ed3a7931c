# shellcheck shell=bash
# Chromium and its WebDriver, for the status page.

need chromium
need chromedriver chromium-driver
