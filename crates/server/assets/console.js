// Adds to the server's pages: automatic refresh, forms in dialogs, and keyboard shortcuts. It runs
// before the page is drawn, so that the chosen theme applies from the start.
/* global root, all, one, closest, dialog, load, update, fieldsOf */
"use strict";

// Refreshing

/** The longest wait between refreshes. */
const MAX_WAIT = 30_000;

let refreshTimer = 0;
/** Counts the refreshes, so that only the answer to the last is shown. */
let refreshes = 0;
/** When what the page shows was read. */
let freshAt = new Date();

const freshTime = () => `${freshAt.toISOString().slice(11, 19)} UTC`;

/** @param {string} text @param {string} tone @param {string} warning */
function showStatus(text, tone, warning = "") {
  const [shown, banner] = [one("#refresh-status"), one("#outdated")];
  if (shown && shown.textContent !== text) Object.assign(shown, { textContent: text, className: `refresh-status ${tone}` });
  if (banner && banner.textContent !== warning) banner.textContent = warning;
  root.classList.toggle("stale", warning !== "");
}

/** Sets the status of a page that has just been read. */
function showFresh() {
  if (!one("main[data-live]")) showStatus("", "");
  else if (one("main[data-failed]")) showStatus("Trying again", "bad");
  else showStatus("Live", "good");
}

/** @param {string} cause */
function showOutdated(cause) {
  if (one("main[data-failed]")) return;
  showStatus(`No answer since ${freshTime()}`, "bad", `This page is out of date: it was read at ${freshTime()}. ${cause}`);
}

/**
 * Reads the page again. It stays as it is while text is selected, a dialog is open or, unless `despiteTicks`, rows are
 * ticked. It is read even then, to learn whether the relay and the database still answer.
 */
async function refresh(despiteTicks = false) {
  clearTimeout(refreshTimer);
  const main = one("main[data-live]");
  if (!main || document.hidden) return;
  const [start, mine] = [performance.now(), ++refreshes];
  // A tab that was hidden, or a request that hangs, must not go on saying that it is live.
  const late = setTimeout(() => one("#refresh-status.good") && showStatus(`As of ${freshTime()}`, "warn"), 2000);
  const answer = await load(location.href).catch(() => null);
  clearTimeout(late);
  if (mine !== refreshes) return;
  const isHeld = one("dialog[open]") || getSelection()?.toString() || (!despiteTicks && one("td :checked"));
  if (!answer) showOutdated("The relay does not answer.");
  else if (answer.status >= 500 || answer.status === 429) showOutdated(`${one(".error", answer.main)?.textContent}.`);
  else if (isHeld) showStatus(`Held at ${freshTime()}`, "warn");
  else {
    update(main, answer.main);
    main.toggleAttribute("data-failed", answer.status >= 400);
    [document.title, freshAt] = [answer.title, new Date()];
    showTicks();
    showFresh();
  }
  // Refresh less often when the server is slow to answer.
  refreshTimer = setTimeout(refresh, Math.min(Math.max(5000, 40 * (performance.now() - start)), MAX_WAIT));
}

document.addEventListener("visibilitychange", () => refresh());

// Ticks
//
// A list's ticks are kept for the tab, as what they stand for and not as rows, so they last through paging and Back.

/** A tick's value names a message or a queue, and may go on to the version that was seen. @param {string} value */
const subject = (value) => value.split("&version=")[0];

const tickBoxes = () => /** @type {HTMLInputElement[]} */ (all("[data-ticks] td [type=checkbox]"));

const ticksKey = () => `ticks ${location.pathname} ${one("[data-ticks]")?.dataset.ticks}`;

/** @returns {string[]} */
const readTicks = () => JSON.parse(sessionStorage.getItem(ticksKey()) ?? "[]");

/** @param {string[]} values */
function writeTicks(values) {
  sessionStorage.setItem(ticksKey(), JSON.stringify(values));
  showTicks();
}

function showTicks() {
  const [ticked, boxes] = [new Set(readTicks().map(subject)), tickBoxes()];
  boxes.forEach((box) => (box.checked = ticked.has(subject(box.value))));
  const here = boxes.filter((box) => box.checked).length;
  all("[data-all]").forEach((box) => Object.assign(box, { checked: here === boxes.length }));
  const untick = Object.assign(document.createElement("button"), { type: "button", className: "quiet", textContent: "Untick all" });
  untick.toggleAttribute("data-untick");
  const elsewhere = ticked.size > here ? `, ${ticked.size - here} not on this page` : "";
  one("[data-ticked]")?.replaceChildren(...(ticked.size > 0 ? [`${ticked.size} ticked${elsewhere}`, untick] : []));
}

document.addEventListener("change", (event) => {
  const boxes = tickBoxes().filter((box) => box === event.target || closest(event, "[data-all]"));
  if (boxes.length === 0) return;
  const values = boxes.map((box) => box.value);
  const others = readTicks().filter((old) => !values.some((value) => subject(value) === subject(old)));
  writeTicks(closest(event, ":checked") ? [...others, ...values] : others);
});

// Dialogs

let pollTimer = 0;
/** Counts the forms sent, so that only the answer to the last is shown. */
let formsSent = 0;
/** Whether the dialog is about the ticked rows, and whether its change has been asked for. */
let [usesTicks, changed] = [false, false];

/** Only the relay that started an operation knows it, and a load balancer may choose another. So we ask this often. */
const RELAY_TRIES = 20;

/** @param {HTMLFormElement} form @param {HTMLElement | null} button */
async function send(form, button) {
  const [box, mine] = [dialog("dialog"), ++formsSent];
  // A field named "action" hides the form's property of that name.
  const url = new URL(form.getAttribute("action") ?? "", location.href);
  const fields = fieldsOf(form, button);
  const posts = form.method === "post";
  if (!posts) url.search = `${fields}`;
  if (box.contains(form)) changed ||= button !== null;
  else usesTicks = Boolean(one("[data-ticked]", form));
  if (one("[data-ticked]", form)) {
    tickBoxes().forEach(({ value }) => fields.delete("with", value));
    readTicks().forEach((value) => fields.append("with", value));
  }
  clearTimeout(pollTimer);
  button?.setAttribute("aria-busy", "true");
  try {
    const ask = () => load(url, posts ? { method: "POST", body: fields } : {});
    let { status, main } = await ask();
    for (let tries = 1; status === 404 && form.matches("[data-one-relay]") && tries < RELAY_TRIES; tries++) {
      ({ status, main } = await ask());
    }
    if (mine !== formsSent) return;
    const slot = one(".error", form);
    if (status >= 400 && slot) slot.textContent = one(".error", main)?.textContent ?? "";
    else showInDialog(main, form.matches("[data-again]") && Boolean(one("[data-again]", main)));
  } catch (error) {
    if (mine !== formsSent) return;
    box.close();
    alert(`The relay did not answer (${error}). The audit log shows whether anything was changed.`);
  } finally {
    button?.removeAttribute("aria-busy");
  }
}

/** @param {HTMLElement} main @param {boolean} isUpdate */
function showInDialog(main, isUpdate) {
  const box = dialog("dialog");
  if (isUpdate) update(box, main);
  else {
    box.replaceChildren(...main.childNodes);
    if (!box.open) box.showModal();
    (one("input:not([type=hidden])", box) ?? one("[data-close]", box))?.focus();
  }
  poll();
}

/** Polls a count or a change that is still running. */
function poll() {
  const form = one("[data-again]");
  if (form instanceof HTMLFormElement) pollTimer = setTimeout(() => send(form, null), 100);
}

function afterDialog() {
  formsSent++;
  clearTimeout(pollTimer);
  dialog("dialog").replaceChildren();
  if (changed && !one("main[data-live]")) location.reload();
  if (changed && usesTicks) writeTicks([]);
  changed = false;
  refresh(true);
}

document.addEventListener("submit", (event) => {
  const form = closest(event, "[data-dialog]");
  if (!(form instanceof HTMLFormElement)) return;
  event.preventDefault();
  if (!event.submitter?.hasAttribute("aria-busy")) send(form, event.submitter);
});

// Buttons and keys

document.addEventListener("click", (event) => {
  if (closest(event, "dialog [data-close]")) {
    event.preventDefault();
    dialog("dialog").close();
  } else if (closest(event, "[data-untick]")) writeTicks([]);
  else if (closest(event, "[data-keys]")) dialog("keys").showModal();
  else if (closest(event, "[data-theme]")) {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.scheme = (root.dataset.scheme || system) === "dark" ? "light" : "dark";
    localStorage.setItem("scheme", root.dataset.scheme === system ? "" : root.dataset.scheme);
  }
});

let lastKey = "";

document.addEventListener("keydown", (event) => {
  const typing = closest(event, "input:not([type=checkbox])");
  if (typing || one("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey) return;
  const [key, before] = [event.key, lastKey];
  const [rows, row] = [all("[data-row]"), closest(event, "[data-row]")];
  lastKey = key;
  if (before === "g") all("[data-go]").find((link) => link.dataset.go === key)?.click();
  else if (key === "/") one("#find")?.focus();
  else if (key === "?") dialog("keys")?.showModal();
  else if (key === "x" && row) one("[type=checkbox]", row)?.click();
  else if (key === "j" || key === "k") {
    const linked = rows.filter((each) => one("a", each));
    const next = linked[row ? linked.indexOf(row) + (key === "j" ? 1 : -1) : 0];
    if (next) one("a", next)?.focus();
  } else return;
  if (key.length === 1) event.preventDefault();
});

// Reading a chart under the pointer

/** @param {PointerEvent} event */
function readChart(event) {
  const [chart, plot] = [closest(event, ".chart"), closest(event, ".plot svg")];
  if (!chart || !plot) return;
  const { left, width } = plot.getBoundingClientRect();
  const share = Math.min(Math.max((event.clientX - left) / width, 0), 1);
  const shown = event.type !== "pointerout";
  let at = 0;
  for (const value of all("[data-readings]", chart)) {
    const readings = value.dataset.readings?.split("|") ?? [];
    at = Math.round(share * (readings.length - 1));
    value.textContent = shown ? readings[at] : "";
  }
  const time = new Date(Number(chart.dataset.first) + at * Number(chart.dataset.step));
  one("output", chart)?.replaceChildren(shown ? `${time.toISOString().slice(5, 19).replace("T", " ")} UTC` : "");
  one(".cursor", chart)?.setAttribute("d", shown ? `M${share * 1000} 0v100` : "");
}

document.addEventListener("pointermove", readChart);
document.addEventListener("pointerout", readChart);

// Starting

/** The link that `sendoff dev` prints has its token in the fragment, which browsers never send. */
function signInByLink() {
  const [token, field] = [new URLSearchParams(location.hash.slice(1)).get("token"), one("#token")];
  if (!token || !(field instanceof HTMLInputElement)) return;
  history.replaceState(null, "", location.pathname + location.search);
  field.value = token;
  field.form?.submit();
}

addEventListener("hashchange", signInByLink);
addEventListener("DOMContentLoaded", () => {
  signInByLink();
  dialog("dialog")?.addEventListener("close", afterDialog);
  poll();
  if (one("#login")) sessionStorage.clear();
  showTicks();
  one(".tabs")?.scrollTo({ left: (one(".tabs [aria-current]")?.offsetLeft ?? 0) - innerWidth / 2 });
  showFresh();
  refreshTimer = setTimeout(refresh, 5000);
});
// Back can bring a page out of the browser's memory, as it was when it was left.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  showTicks();
  if (one("main[data-live]")) refresh(true);
  else location.reload();
});

root.dataset.scheme = localStorage.getItem("scheme") ?? "";
