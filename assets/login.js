// Adds "Log out" to the masthead, once Gradio has drawn it. Only a server with a login sends this.
(() => {
  function addLink() {
    const masthead = document.querySelector(".masthead");
    if (!masthead) return false;
    const { root, username } = window.gradio_config;
    const link = Object.assign(document.createElement("a"), { textContent: "Log out" });
    link.href = `${new URL(root).pathname.replace(/\/$/, "")}/logout`;
    link.addEventListener("click", window.vlmDemo.draft.forget);
    const account = Object.assign(document.createElement("p"), { className: "account" });
    account.append(username ? `${username} · ` : "", link);
    masthead.append(account);
    return true;
  }
  if (addLink()) return;
  const watcher = new MutationObserver(() => addLink() && watcher.disconnect());
  watcher.observe(document.documentElement, { childList: true, subtree: true });
})();
