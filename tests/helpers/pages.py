"""Reading the HTML and Markdown that reports write."""

from html.parser import HTMLParser

from markdown_it import MarkdownIt

HOSTILE = "<script>x</script>|$\\frac$*[a](b)*@team"


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def from_markdown(text):
    return Elements(MarkdownIt().enable("table").render(text))
