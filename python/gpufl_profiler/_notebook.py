"""Shows a page inside a notebook."""

import html

# Without this, a link to a section would load the notebook's own address into the frame.
_BASE = '<base href="about:srcdoc">'


def framed(page: str) -> str:
    """The page's scripts run, but with no access to the notebook, and its styles stay inside."""
    page = page.replace("<title>", f"{_BASE}<title>", 1)
    return (
        '<div style="height: 720px; resize: vertical; overflow: hidden">'
        '<iframe title="gpufl report" sandbox="allow-scripts" '
        f'style="width: 100%; height: 100%; border: 0" srcdoc="{html.escape(page)}"></iframe></div>'
    )
