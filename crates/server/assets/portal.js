// Adds to the portal's pages: automatic refresh, and forms in dialogs. It uses no cookies or storage, which a browser
// may deny to a frame on another site.
/* global all, one, closest, dialog, load, update, fieldsOf */
"use strict";

// Refreshing

let nextRead = 0;
/** Counts the reads, so that only the answer to the last is shown. */
let reads = 0;

/** Reads the page again soon, and then less and less often. @param {number} wait */
function keepFresh(wait = 500) {
  clearTimeout(nextRead);
  const mine = ++reads;
  nextRead = setTimeout(async () => {
    const main = one("main[data-live]");
    if (!main || document.hidden) return;
    const answer = await load(location.href).catch(() => null);
    if (mine !== reads) return;
    const isRead = answer && answer.status < 500 && answer.status !== 429;
    one("#outdated")?.replaceChildren(isRead ? "" : "This page is out of date, as the server does not answer.");
    if (isRead && !getSelection()?.toString()) {
      update(main, answer.main);
      main.toggleAttribute("data-live", answer.main.hasAttribute("data-live"));
    }
    keepFresh(Math.min(wait * 2, 8000));
  }, wait);
}

// Forms

/** @param {Node[]} content */
function showSheet(content) {
  const box = dialog("dialog");
  box.replaceChildren(...content);
  one("h1", box)?.setAttribute("id", "question");
  if (!box.open) box.showModal();
  one("select, :checked, [data-close]", box)?.focus();
}

/** Sends a form, and keeps what was typed in it if it is refused. @param {HTMLFormElement} form @param {HTMLElement | null} button */
async function submit(form, button) {
  if (one("[aria-busy]", form)) return;
  button?.setAttribute("aria-busy", "true");
  const answer = await load(form.action, { method: "POST", body: fieldsOf(form, button) }).catch(() => null);
  if (answer?.movedTo && answer.status < 400) return location.assign(answer.movedTo);
  button?.removeAttribute("aria-busy");
  const slot = form.isConnected ? one(".error", form) : undefined;
  if (!answer) (slot ?? one("#outdated"))?.replaceChildren("The server did not answer. Check whether the change was made.");
  else if (answer.status >= 400 && slot) slot.textContent = one(".error", answer.main)?.textContent ?? "";
  else showSheet([...answer.main.childNodes]);
  keepFresh();
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target instanceof HTMLFormElement) submit(event.target, event.submitter);
});

/** Copies the text before a button. A frame may be denied the clipboard, so this selects it too. @param {HTMLElement} button */
async function copy(button) {
  const text = button.previousElementSibling;
  if (!text) return;
  getSelection()?.selectAllChildren(text);
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected";
  }
}

/** Adds an empty row for a header, and moves the button to it. @param {HTMLElement} button */
function addRow(button) {
  const row = button.parentElement;
  const fresh = /** @type {HTMLElement} */ (row?.cloneNode(true));
  all("input", fresh).forEach((input) => Object.assign(input, { value: "" }));
  row?.after(fresh);
  button.remove();
  one("input", fresh)?.focus();
}

document.addEventListener("click", (event) => {
  const button = closest(event, "button, a");
  if (button?.matches("dialog [data-close]")) {
    event.preventDefault();
    dialog("dialog").close();
  } else if (button?.matches("[data-open]")) showSheet(all(`main [data-sheet=${button.dataset.open}]`).map((it) => it.cloneNode(true)));
  else if (button?.matches("[data-copy]")) copy(button);
  else if (button?.matches("[data-more]")) addRow(button);
});

// Starting

document.addEventListener("visibilitychange", () => keepFresh());
addEventListener("DOMContentLoaded", () => {
  const box = dialog("dialog");
  // A secret must not stay in the page once its dialog is closed.
  box.addEventListener("close", () => box.open || box.replaceChildren());
  keepFresh(new URLSearchParams(location.search).has("done") ? 1000 : 4000);
});
// Back can bring a page out of the browser's memory, with a form that is still busy.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
