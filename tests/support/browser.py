"""One person at the page."""

import time

from playwright.sync_api import expect

REAL_MODEL_MS = 400_000  # a download, a load and an answer on two slow cores
# Follows Gradio's events by their ids. Open requests would not tell: when an event's result
# overtakes the reply to its own submission, Gradio opens a stream that stays open with no event.
_WATCH_EVENTS = """{
  const pending = new Set(), completed = new Set(), { fetch } = window;
  async function follow(stream) {
    let text = "";
    for await (const bytes of stream) {
      const lines = (text + new TextDecoder().decode(bytes)).split("\\n");
      text = lines.pop();
      for (const line of lines.filter((line) => line.includes('"process_completed"'))) {
        completed.add(JSON.parse(line.slice("data:".length)).event_id);
      }
    }
  }
  window.fetch = (...request) => {
    const address = String(request[0].url ?? request[0]), answer = fetch(...request);
    if (address.includes("/queue/join")) {
      pending.add(answer);
      answer.then((reply) => reply.clone().json())
        .then(({ event_id }) => event_id && pending.add(event_id), () => {})
        .then(() => pending.delete(answer));
    } else if (address.includes("/queue/data")) {
      answer.then((reply) => follow(reply.clone().body)).catch(() => {});
    }
    return answer;
  };
  window.eventWatch = {
    calmFrames: 0,
    isCalm() {
      this.calmFrames = pending.isSubsetOf(completed) ? this.calmFrames + 1 : 0;
      return this.calmFrames > 5;
    },
  };
}"""
# The logo that Gradio shows while it loads goes on moving, unseen, for longer than most tests last.
_STILL_LOGO = """{
  const { requestAnimationFrame } = window;
  window.requestAnimationFrame = (step) =>
    /tasks.forEach/.test(step) ? 0 : requestAnimationFrame(step);
}"""


def new_context(browser):
    """One person's browser, to be used again: with warm caches a page loads in half the time."""
    context = browser.new_context(
        viewport={"width": 1366, "height": 900},
        permissions=["clipboard-read", "clipboard-write"],
        reduced_motion="reduce",
    )
    context.add_init_script(_WATCH_EVENTS + _STILL_LOGO)
    context.new_page()  # stays open, and so keeps the process that has compiled Gradio's script
    return context


def forget_visits(context):
    for page in context.pages[1:]:
        page.close()
    context.clear_cookies()


class Visit:
    """`box`, `log` and the other parts are those of the tab that was opened last."""

    def __init__(self, context, url, tab, viewport=None, extra_http_headers=None):
        self.page = page = context.new_page()
        self.problems = []
        page.on("pageerror", lambda error: self.problems.append(f"script error: {error}"))
        # The page's policy blocks outside requests. Routing them would turn the cache off.
        page.on(
            "console",
            lambda line: "Security Policy" in line.text and self.problems.append(line.text),
        )
        if viewport:
            page.set_viewport_size(viewport)
        if extra_http_headers:
            page.set_extra_http_headers(extra_http_headers)
        page.goto(url)
        self.open_tab(tab)

    def open_tab(self, tab):
        page = self.page
        page.get_by_role("tab", name=tab.capitalize()).click()
        self.input = page.locator(f"#{tab}-input")
        self.box = self.input.locator("textarea")
        self.notice = page.locator(f"#{tab}-notice")
        self.files = page.locator(f"#{tab}-files")
        self.log = page.locator(f"#{tab}-log")
        self.answers = self.log.locator(".answer-text")
        self.facts = self.log.locator(".facts")
        self.progress = page.locator(f"#{tab}-progress")
        self.questions = self.log.locator(".question-text")
        self.settle(self.input)

    def unfold(self, accordion):
        panel = self.page.locator(f"#{accordion}")
        panel.get_by_role("button").first.click()
        self.settle(panel.locator("input, textarea").filter(visible=True).first)
        return panel

    def settle(self, control):
        """Gradio resets controls in the two frames after they first show: too soon for a person."""
        control.wait_for()
        self.page.evaluate(
            "async () => { for (let n = 0; n < 5; n++) await new Promise(requestAnimationFrame) }"
        )

    def attach(self, *paths):
        self.input.locator("input[type=file]").set_input_files(paths)

    def ask(self, question, *paths):
        if paths:
            self.attach(*paths)
        self.box.fill(question)
        self.box.press("Enter")

    def wait_for_answers(self, count, timeout=None):
        expect(self.facts).to_have_count(count, timeout=timeout)
        self.input.locator(".submit-button").wait_for()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def download(self, label):
        return self.downloaded(self.button(f"Download {label}")).path().read_text()

    def downloaded(self, control):
        with self.page.expect_download() as started:
            control.click()
        return started.value

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def start_anew(self, noun="conversation"):
        self.button(f"New {noun}").click()
        expect(self.log.locator(".welcome")).to_be_visible()

    def edit(self, index, text):
        self.button("Edit").nth(index).click()
        editor = self.log.get_by_label("Edited text")
        editor.fill(text)
        editor.press("Enter")

    def overflow(self):
        """How far the page scrolls sideways."""
        return self.page.evaluate("document.documentElement.scrollWidth - innerWidth")

    def choose(self, picker, model):
        self.page.locator(f"#{picker} input").click()
        self.page.get_by_role("option", name=model).click()

    def wait_until_idle(self):
        """For several frames on end, since one event can set off another."""
        self.page.evaluate("eventWatch.calmFrames = 0")
        self.page.wait_for_function("eventWatch.isCalm()")

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(50)
