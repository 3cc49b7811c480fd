// The Batch tab's table: a click anywhere on a row opens it, and a redraw keeps the keyboard's place.
(() => {
  document.addEventListener("click", ({ target }) => {
    const row = target.closest?.("#batch-log tr.result");
    if (row && !target.closest("button") && !String(getSelection())) row.querySelector("button").click();
  });

  let place = null;
  document.addEventListener("focusin", ({ target }) => {
    place = target.closest?.("#batch-log") ? target.dataset.id : null;
  });
  document.addEventListener("pointerdown", () => (place = null));
  new MutationObserver(() => {
    if (!place || document.activeElement !== document.body) return;
    const log = document.querySelector("#batch-log");
    const same = log?.querySelector(`[data-id="${CSS.escape(place)}"]:enabled`);
    (same ?? log?.querySelector(".pager button:enabled"))?.focus({ preventScroll: true });
  }).observe(document.documentElement, { childList: true, subtree: true });
})();
