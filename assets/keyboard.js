// Keeps the page usable by keyboard and screen reader where Gradio's own markup would not.
(() => {
  const LIST_KEYS = ["ArrowUp", "ArrowDown", "Home", "End", "Enter", "Escape"];
  const DROPDOWN = "[role=combobox][readonly]";
  let typing = false; // with a pointer, moving the focus would only bring up a phone's keyboard
  let held = null;

  document.addEventListener("pointerdown", () => ((typing = false), (held = null)), true);
  document.addEventListener(
    "keydown",
    (event) => {
      const { key, target } = event;
      typing = true;
      hold(target);
      if (!target.matches?.(DROPDOWN)) return;
      if (key === "Enter") target.addEventListener("blur", () => setTimeout(returnTo, 0, target), { once: true });
      if (LIST_KEYS.includes(key)) return;
      // Gradio opens a dropdown on any key, a moment later: after Tab, it would stay open for good.
      event.stopPropagation();
      target.closest(".wrap").querySelector("[role=listbox]")?.setAttribute("tabindex", -1);
    },
    true,
  );
  document.addEventListener("focusin", ({ target }) => typing && hold(target));

  // Gradio drops the focus once an option is chosen, and the arrow keys would then do nothing.
  function returnTo(dropdown) {
    if (!typing || document.activeElement !== document.body) return;
    dropdown.focus();
    dropdown.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true }));
  }
  // Only gaining the focus opens the list, so a click on a shut one that has it would do nothing.
  document.addEventListener("pointerdown", ({ target }) => target.matches?.(`${DROPDOWN}[aria-expanded=false]`) && target.blur());

  function hold(element) {
    const area = element.closest?.("[id$=-log], [id$=-files], .composer");
    held = area && { element, area };
  }

  function identity(element) {
    const { action, id } = (element.form ?? element).dataset;
    return [action, id, element.ariaLabel ?? element.textContent].join();
  }

  // A redraw replaces the focused control. Its twin takes over, or else the message box.
  function refocus() {
    if (!held || held.element.isConnected || document.activeElement !== document.body) return;
    const { element, area } = held;
    const twin = [...area.querySelectorAll(`${element.tagName}:not(:disabled)`)].find((each) => identity(each) === identity(element));
    const stepper = element.dataset.action === "version" ? area.querySelector(`.versions [data-id="${element.dataset.id}"]:enabled`) : null;
    const near = area.id.endsWith("-files") ? area.querySelector("nav button:enabled, .page, input") : stepper;
    const composer = area.closest("[role=tabpanel]")?.querySelector(".composer");
    (twin ?? near ?? composer?.querySelector("textarea") ?? composer?.querySelector("button"))?.focus({ preventScroll: !!twin });
  }

  new MutationObserver(() => held && requestAnimationFrame(refocus)).observe(document.documentElement, { childList: true, subtree: true });

  // Gradio labels each chat message with its source, which here is HTML.
  function unlabel() {
    for (const message of document.querySelectorAll("#chat-log :is([data-testid=user], [data-testid=bot])[aria-label]")) {
      message.removeAttribute("aria-label");
    }
  }
  new MutationObserver(unlabel).observe(document.documentElement, { childList: true, subtree: true, attributeFilter: ["aria-label"] });
})();
