// What the console's script and the portal's both use. It is served in front of each.
/* exported root, all, one, closest, dialog, load, update, fieldsOf */
"use strict";

const root = document.documentElement;

/** @param {string} selector @param {ParentNode} within */
const all = (selector, within = document) =>
  /** @type {HTMLElement[]} */ ([...within.querySelectorAll(selector)]);

/** @param {string} selector @param {ParentNode} within @returns {HTMLElement | undefined} */
const one = (selector, within = document) => all(selector, within)[0];

/** @param {Event} event @param {string} selector */
const closest = ({ target }, selector) =>
  target instanceof Element ? /** @type {HTMLElement | null} */ (target.closest(selector)) : null;

/** @param {string} id */
const dialog = (id) => /** @type {HTMLDialogElement} */ (document.getElementById(id));

/** Fetches one of our pages. @param {string | URL} url @param {RequestInit} [options] */
async function load(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000), ...options });
  // The console's session has expired. Reloading leads to the sign-in form, and then back here.
  if (new URL(response.url).pathname === "/login") location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = one("#main", page);
  if (!main) throw new Error(`the answer was ${response.status} ${response.statusText}`);
  return { status: response.status, title: page.title, main, movedTo: response.redirected ? response.url : null };
}

/** Makes `old` like `fresh`, keeping focus and scroll positions. @param {Node} old @param {Node} fresh */
function morph(old, fresh) {
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  olds.slice(news.length).forEach((node) => node.remove());
  news.forEach((to, at) => {
    const from = olds[at];
    if (!from) old.appendChild(to);
    else if (from.isEqualNode(to)) return;
    else if (from instanceof Element && to instanceof Element && from.tagName === to.tagName) {
      for (const name of from.getAttributeNames()) {
        if (!to.hasAttribute(name) && name !== "open") from.removeAttribute(name);
      }
      for (const { name, value } of to.attributes) from.setAttribute(name, value);
      morph(from, to);
    } else from.replaceWith(to);
  });
}

/** What a control is for, wherever on the page it is. @param {Element} control */
function identify(control) {
  const row = control.closest("[data-row]");
  const purpose = control.getAttribute("href") ?? control.getAttribute(control.matches("button, [type=checkbox]") ? "value" : "name");
  return JSON.stringify([control.tagName, purpose, row && one("a", row)?.getAttribute("href")]);
}

/** As `morph`, but the focus follows its control, and is lost if that has gone. @param {HTMLElement} old @param {Node} fresh */
function update(old, fresh) {
  // `:focus` matches nothing while another window is in front.
  const active = document.activeElement;
  const focused = active instanceof HTMLElement && active !== old && old.contains(active) ? active : null;
  const before = focused && identify(focused);
  morph(old, fresh);
  if (!focused || (focused.isConnected && identify(focused) === before)) return;
  focused.blur();
  all(focused.tagName, old).find((it) => identify(it) === before)?.focus({ preventScroll: true });
}

/** A form's fields, as its button would send them. @param {HTMLFormElement} form @param {HTMLElement | null} button */
const fieldsOf = (form, button) => new URLSearchParams([...new FormData(form, button)].map(([name, value]) => [name, `${value}`]));
