// Keeps the inbox up to date, so that a click can only answer a call that the person has seen.
// A card that is settled keeps its place and size, and new cards go below the others.
"use strict";

const REFRESH_MS = 1000;
const LOCKED_MS = 1000; // After a button appears, and after any answer: longer than a double click.
const CLOSED_MS = 15000; // How long settled cards stay, once no card waits.
const BUTTONS = ".request button[name=answer]";

// Where the mouse is. A new page is not told until it moves, so every page passes it on.
let pointer = JSON.parse(sessionStorage.getItem("pointer"));
let locks = new WeakMap();
let lastWaiting = 0;
let unseen = null; // The first card that arrived out of sight.
let refreshing = Promise.resolve();

// A button is live once it has been shown for a while, and the pointer was seen outside it where
// it is now. So one that appears or scrolls under the pointer is locked until the pointer leaves.
function lockButtons() {
  for (const button of document.querySelectorAll(BUTTONS)) {
    if (!locks.has(button)) locks.set(button, { until: performance.now() + LOCKED_MS });
    const lock = locks.get(button);
    const { left, right, top, bottom } = button.getBoundingClientRect();
    if (lock.left !== left || lock.top !== top) Object.assign(lock, { left, top, wasClear: false });
    const isNew = performance.now() < lock.until;
    if (pointer) {
      const { x, y } = pointer;
      lock.wasClear ||= x < left - 1 || x > right + 1 || y < top - 1 || y > bottom + 1;
    } else {
      lock.wasClear ||= !isNew;
    }
    const isChosen = lock.wasClear || button.matches(":focus-visible");
    // Not `disabled`, or Tab would skip a locked Deny and land on Approve.
    button.setAttribute("aria-disabled", isNew || !isChosen || "isSending" in button.form.dataset);
    button.title = isChosen ? "" : "Move the pointer away and back";
  }
}

function lockAfresh() {
  locks = new WeakMap();
  lockButtons();
}

function notePointer(event) {
  lockButtons();
  pointer = event.pointerType === "mouse" ? { x: event.clientX, y: event.clientY } : null;
}

async function answer(button) {
  const form = button.form;
  const body = new URLSearchParams(new FormData(form));
  body.set("answer", button.value);
  form.dataset.isSending = "";
  lockAfresh();
  const reply = await fetch(form.action, { method: "POST", body, redirect: "manual" }).catch(() => {});
  // After a 409 the card itself says who answered first, or that the request is over.
  const isSettled = reply?.type === "opaqueredirect" || reply?.status === 409;
  say("too-late", reply?.status === 409);
  say("not-sent", !isSettled);
  // The server has kept the answer in a cookie, and shows it again after the sign-in.
  say("was-signed-out", reply?.status === 401);
  say("was-lost", reply?.status !== 401);
  if (reply?.status === 401) document.querySelector("#was-signed-out a").focus();
  if (!isSettled) delete form.dataset.isSending;
  refreshSoon();
}

function say(notice, isShown) {
  document.getElementById(notice).hidden = !isShown;
}

function refreshSoon() {
  refreshing = refreshing.then(refresh).then(
    () => say("out-of-date", false),
    () => say("out-of-date", true),
  );
  return refreshing;
}

async function refresh() {
  const cards = document.getElementById("cards");
  const main = document.querySelector("main");
  const isWaiting = Boolean(cards.querySelector(".request"));
  if (isWaiting) lastWaiting = performance.now();
  if (performance.now() - lastWaiting > CLOSED_MS && !isWaiting) {
    if (cards.contains(document.activeElement)) cards.focus({ preventScroll: true });
    cards.replaceChildren();
    say("too-late", false);
    main.style.minHeight = "";
  }
  // An approved call is followed further, to show whether it ran.
  const followed = [...cards.querySelectorAll(".request")];
  followed.push(...[...cards.querySelectorAll(".closed:has(.approved)")].slice(-20));
  const skip = isWaiting && new URLSearchParams(location.search).get("skip");
  const query = new URLSearchParams(skip ? { skip } : {});
  for (const card of followed) query.append("shown", card.dataset.id);
  const reply = await fetch(`/inbox?${query}`, { signal: AbortSignal.timeout(30000) });
  if (reply.status === 401 && !isWaiting) location.reload();
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const part of fresh.querySelectorAll("noscript")) part.remove();

  // A page that got shorter could scroll by itself.
  main.style.minHeight = `${main.getBoundingClientRect().height}px`;
  for (const card of [...fresh.getElementById("cards").children]) {
    const old = followed.find((each) => each.dataset.id === card.dataset.id);
    if (old) close(old, card);
    else add(card);
  }
  for (const times of fresh.querySelectorAll("#still-waiting .times")) {
    document.querySelector(`#request-${times.dataset.id} .times`).textContent = times.textContent;
  }
  // A sign-in in another tab changes the token.
  for (const field of document.querySelectorAll("[name=token]")) {
    field.value = fresh.querySelector("[name=token]").value;
  }
  document.title = fresh.title;
  for (const part of ["header nav a[aria-current]", "#after-cards", "#earlier"]) {
    copyContent(document.querySelector(part), fresh.querySelector(part));
  }
  lockButtons();
  pointToUnseen();
}

function add(card) {
  document.getElementById("cards").append(card);
  unseen ??= card;
}

function pointToUnseen() {
  const isBelow = unseen?.matches(".request") && unseen.getBoundingClientRect().top > innerHeight - 60;
  if (isBelow) document.querySelector("#new-below a").hash = unseen.id;
  else unseen = null;
  say("new-below", isBelow);
}

// A half-typed reason outlasts a reload and a sign-in.
function keepReason({ target }) {
  if (target.matches(".request [name=reason]")) {
    sessionStorage.setItem(target.closest("article").id, target.value);
  }
}

function restoreReasons() {
  for (const field of document.querySelectorAll(".request [name=reason]")) {
    field.value ||= sessionStorage.getItem(field.closest("article").id) ?? "";
  }
}

function close(card, closed) {
  sessionStorage.removeItem(card.id);
  const hadFocus = card.contains(document.activeElement);
  card.style.height = `${card.getBoundingClientRect().height}px`;
  card.className = closed.className;
  if (hadFocus) card.focus({ preventScroll: true });
  copyContent(card, closed);
}

function copyContent(part, fresh) {
  if (part.innerHTML !== fresh.innerHTML && !part.querySelector(":focus-visible")) {
    part.replaceChildren(...fresh.childNodes);
  }
}

async function keepRefreshing() {
  await refreshSoon();
  setTimeout(keepRefreshing, REFRESH_MS);
}

addEventListener("click", (event) => {
  if (!event.target.matches(BUTTONS)) return;
  event.preventDefault();
  lockButtons();
  if (event.target.getAttribute("aria-disabled") === "false") answer(event.target);
});
// A key that is held down presses nothing, and a click gives a locked button no focus.
addEventListener("keydown", (event) => {
  if (event.repeat && event.key !== "Tab" && event.target.matches(BUTTONS)) event.preventDefault();
});
addEventListener("mousedown", (event) => {
  if (event.target.matches("[aria-disabled=true]")) event.preventDefault();
});
addEventListener("input", keepReason);
addEventListener("pointerover", notePointer);
addEventListener("pointermove", notePointer);
addEventListener("scroll", lockButtons);
addEventListener("visibilitychange", lockAfresh);
addEventListener("pagehide", () => sessionStorage.setItem("pointer", JSON.stringify(pointer)));
addEventListener("DOMContentLoaded", () => {
  if (!document.getElementById("cards")) return;
  restoreReasons();
  addEventListener("scroll", pointToUnseen);
  // A browser slows the timers of a tab that is out of sight.
  addEventListener("visibilitychange", refreshSoon);
  lockButtons();
  setInterval(lockButtons, 50);
  setTimeout(keepRefreshing, REFRESH_MS);
});
