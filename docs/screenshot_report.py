"""Make docs/report.png from the demo's page: python docs/screenshot_report.py dataselect-demo/report.html"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

EXCERPT = """
nav, footer, section:not(#support, #concepts), section > p, .plot figcaption, #show-heat, label,
.concept:nth-of-type(n + 3), .reduced .concept:nth-of-type(2) { display: none; }
body { padding: 30px 28px 14px; }
section { margin-top: 20px; padding-top: 18px; }
.frame { height: 240px; }
"""

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1080, "height": 600})
    page.goto(Path(sys.argv[1]).absolute().as_uri())
    page.add_style_tag(content=EXCERPT)
    shot = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
# Fewer levels keep the file small. Their steps start from white, which stays white.
shot.point(lambda level: 255 - (255 - level) // 8 * 8).save(
    Path(__file__).with_name("report.png"), optimize=True
)
