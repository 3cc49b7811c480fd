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


class Visit:
    def __init__(self, browser, url, tab, **options):
        options = {"viewport": {"width": 1366, "height": 900}, **options}
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        self.page = page = context.new_page()
        self.problems = []
        page.on("pageerror", lambda error: self.problems.append(f"script error: {error}"))

        def refuse(route):
            self.problems.append(f"outside request: {route.request.url}")
            route.abort()

        page.route(lambda address: not address.startswith(url.rstrip("/")), refuse)
        page.add_init_script(_WATCH_EVENTS)
        page.goto(url)
        self.open_tab(tab)
        self.tab = tab
        self.input = page.locator(f"#{tab}-input")
        self.box = self.input.locator("textarea")
        self.notice = page.locator(f"#{tab}-notice")
        self.files = page.locator(f"#{tab}-files")
        self.log = page.locator(f"#{tab}-log")
        self.answers = self.log.locator(".answer-text")
        self.facts = self.log.locator(".facts")
        if tab == "transcribe":  # it has no message box
            expect(self.input).to_be_visible()
        else:
            expect(self.box).to_be_editable()

    def open_tab(self, tab):
        self.page.get_by_role("tab", name=tab.capitalize()).click()
        self._settle(self.page.locator(f"#{tab}-input"))

    def unfold(self, accordion):
        panel = self.page.locator(f"#{accordion}")
        panel.get_by_role("button").first.click()
        self._settle(panel.locator("input, textarea").filter(visible=True).first)
        return panel

    def _settle(self, control):
        """Gradio resets controls in the two frames after they first show: too soon for a person."""
        expect(control).to_be_visible()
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
        expect(self.input.get_by_role("button", name="Submit")).to_be_visible()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def download(self, label):
        with self.page.expect_download() as started:
            self.button(f"Download {label}").click()
        return started.value.path().read_text()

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
