// The page dialog, the picture that boxes are drawn on, and news of work that goes on in the background. Builds on page.js.
(() => {
  const { tell } = window.vlmDemo;
  const tabOf = (element) => element.closest("[id$=-log], [id$=-files], .viewer").id.split("-")[0];
  const part = (dialog, name) => dialog.querySelector(`[data-part=${name}]`);

  function request(dialog, action, id, value) {
    dialog.awaited = `${id} ${value}`; // a slower answer to an earlier request is dropped
    tell(dialog.id, { action, id, value });
  }

  function view(button) {
    const dialog = document.getElementById(`${tabOf(button)}-viewer`);
    const { view: id, page } = button.dataset;
    if (!dialog.open) {
      for (const each of dialog.querySelectorAll("[data-part]")) each.innerHTML = each.shown = "";
      part(dialog, "status").innerHTML = '<p class="working">Opening the page</p>';
      dialog.querySelector("[data-zoom]").ariaPressed = "false";
      // The log may be redrawn meanwhile, and the browser would then lose the reader's place.
      const kind = button.matches("button") ? button.classList[1] : "region-link";
      const link = `#${tabOf(button)}-log .${kind}[data-view="${id}"][data-page="${page}"]`;
      dialog.onclose = () => document.querySelector(link)?.focus();
      dialog.showModal();
    }
    request(dialog, "view", id, page);
  }

  function showHighlight(dialog) {
    const mark = dialog.querySelector(".region-mark") ?? dialog.querySelector("mark.number") ?? dialog.querySelector("mark");
    if (mark) mark.scrollIntoView({ block: "center", inline: "center" });
  }

  function fill(tab, { about, parts, again }) {
    const dialog = document.getElementById(`${tab}-viewer`);
    if (again) {
      dialog.close();
      tell(`${tab}-log`, { action: "again", id: again, value: "" });
    }
    if (!dialog.open || about !== dialog.awaited) return;
    const focused = document.activeElement;
    for (const [name, html] of Object.entries(parts)) {
      const element = part(dialog, name);
      if (element.shown !== html) element.innerHTML = element.shown = html;
    }
    if (!focused.isConnected) {
      (dialog.querySelector(`[name="${focused.name}"]:enabled`) ?? part(dialog, "sheet")).focus();
    }
    if (parts.sheet) showHighlight(dialog);
  }

  document.addEventListener("click", ({ target }) => {
    const button = target.closest?.("button, [data-view]");
    if (target.matches?.(".viewer")) target.close(); // its backdrop
    else if (button?.dataset.view) view(button);
    else if (button?.matches(".viewer [data-close]")) button.closest("dialog").close();
    else if (button?.matches(".viewer [data-zoom]")) {
      button.ariaPressed = button.ariaPressed !== "true";
      showHighlight(button.closest("dialog"));
    }
  });

  document.addEventListener("keydown", (event) => {
    const dialog = event.target.closest?.(".viewer");
    const name = { ArrowLeft: "previous", ArrowRight: "next" }[event.key];
    // In the field and on a zoomed page, the arrows have their usual work.
    if (!dialog || !name || event.altKey || event.target.matches("input")) return;
    if (!dialog.querySelector("[data-zoom][aria-pressed=true]")) dialog.querySelector(`[name=${name}]`)?.click();
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.again) return;
    event.preventDefault();
    request(form.closest("dialog"), "pick", form.dataset.again, form.querySelector("input").value);
  });

  const chosen = new Map(); // the picture for each answer's boxes, which a redraw of the log would forget
  document.addEventListener("change", ({ target }) => {
    if (target.matches?.(".which-picture input")) chosen.set(target.name, target.value);
  });
  new MutationObserver(() => {
    for (const [name, value] of chosen) {
      const input = document.querySelector(`[name="${name}"][value="${value}"]`);
      if (input) input.checked = true;
    }
  }).observe(document.documentElement, { childList: true, subtree: true });

  const PATIENCE_MS = 30_000;
  const askedAt = new Map(); // tab -> when its unanswered request for news was sent

  function askForNews() {
    const waiting = [...document.querySelectorAll(".indexing[data-live]")];
    for (const tab of new Set(waiting.map(tabOf))) {
      if (Date.now() - (askedAt.get(tab) ?? 0) < PATIENCE_MS) continue;
      askedAt.set(tab, Date.now());
      tell(`${tab}-news`, { action: "news" });
    }
  }
  setInterval(askForNews, 600);

  function update(tab, { cards }) {
    askedAt.delete(tab);
    for (const line of document.querySelectorAll(`#${tab}-files .indexing[data-live]`)) {
      const template = Object.assign(document.createElement("template"), { innerHTML: cards[line.dataset.card] ?? "" });
      const fresh = template.content.firstElementChild;
      if (fresh?.matches("[data-live]")) {
        line.firstElementChild.textContent = fresh.firstElementChild.textContent; // Cancel keeps its focus
      } else {
        line.removeAttribute("data-live");
        line.replaceChildren(...(fresh?.children ?? []));
      }
    }
  }

  window.vlmDemo.receive = (tab, kind, letter) => letter && { view: fill, news: update }[kind](tab, JSON.parse(letter));
})();
